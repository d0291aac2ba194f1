# Two images from one base, so that a plan is built by the TensorRT that will load it.
#   builder: sentkit itself, for `build-engine` and `package` on the GPU host.
#   server:  Triton and one packaged model, from the build context named `package`.
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.07-py3

FROM ${TRITON_IMAGE} AS base
# A virtual environment, because the base image has its own versions of pydantic, scipy and others.
# Triton's Python backend imports from the first `python3` on PATH.
ENV PIP_NO_CACHE_DIR=1 PYTHONPATH=""
RUN python3 -m venv --without-pip /opt/sentkit \
    && python3 -m pip --python /opt/sentkit/bin/python install pip \
    && python3 -c "import numpy; print('numpy==' + numpy.__version__)" > /opt/sentkit/backend-constraints.txt
ENV PATH=/opt/sentkit/bin:${PATH}

FROM base AS builder
COPY pyproject.toml constraints.txt build/tensorrt_version.py /src/
# Dependencies are installed from an empty source tree, so that a source change does not invalidate this layer.
RUN mkdir -p /src/client/sentkit_client /src/model_repository /src/tools/sentkit \
    && touch /src/README.md \
    && tensorrt_version=$(python3 /src/tensorrt_version.py) \
    && pip install --constraint /src/constraints.txt "/src[tensorrt]" "tensorrt==${tensorrt_version}.*"
COPY client /src/client
COPY model_repository /src/model_repository
COPY tools /src/tools
RUN pip install --no-deps --force-reinstall /src
COPY --chmod=755 build/with-nvidia-environment.sh build/start-builder.sh /opt/sentkit/bin/
# The runtime uid has no passwd entry, and PyTorch needs a home directory and a user name.
ENV HOME=/tmp USER=sentkit
WORKDIR /work
# The container starts as root. start-builder.sh switches to the owner of /work.
ENTRYPOINT ["with-nvidia-environment.sh", "start-builder.sh"]
CMD ["--help"]

FROM base AS server
# The runtime uid may have no passwd entry, and a PyTorch engine needs a home directory and a user name.
ENV OPENBLAS_NUM_THREADS=1 HOME=/tmp USER=sentkit
# The gateway, which limits the size of a request and the APIs that are reachable.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends nginx libnginx-mod-http-js \
    && rm -rf /var/lib/apt/lists/*
COPY --from=package requirements.txt /opt/sentkit/
# The Python backend is compiled against the base image's numpy ABI.
RUN pip install --constraint /opt/sentkit/backend-constraints.txt --requirement /opt/sentkit/requirements.txt
COPY --chmod=755 build/with-nvidia-environment.sh build/tensorrt_version.py /opt/sentkit/bin/
COPY --chmod=755 build/gateway /opt/sentkit/gateway
# The flags come from the checkout and not from the package, so a package of any version can be served.
COPY --chmod=644 model_repository/triton.flags build/container.flags /etc/
COPY --from=package --chown=1000:1000 . /models
RUN python3 /opt/sentkit/bin/tensorrt_version.py --check /models/sentkit-package.json
USER 1000:1000
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=15s --timeout=65s --start-period=5m CMD ["python3", "/models/healthcheck.py", "golden"]
ENTRYPOINT ["with-nvidia-environment.sh", "python3", "/opt/sentkit/gateway/start_server.py", \
    "@/etc/triton.flags", "@/etc/container.flags"]
