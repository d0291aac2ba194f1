# A stand-in for NVIDIA's Triton image, with the same paths, user and entry point. base_image.py creates the context.
ARG DEBIAN_IMAGE
FROM ${DEBIAN_IMAGE}
# NVIDIA's image also has numpy 1 and a pydantic that differs from constraints.txt.
RUN python3 -m pip install --no-cache-dir --break-system-packages "numpy<2" "pydantic==2.9.2" \
    && useradd --uid 1000 triton-server
COPY tritonserver /opt/tritonserver
COPY --chmod=755 nvidia_entrypoint.sh /opt/nvidia/
COPY libnvinfer.so /usr/local/lib/
COPY wheels /opt/stand-in-wheels
RUN ln -s /opt/tritonserver/python_backend_stubs/$(python3 -c "import sysconfig as s; print(s.get_python_version())")/* \
        /opt/tritonserver/backends/python/ \
    && echo /opt/tritonserver/lib > /etc/ld.so.conf.d/tritonserver.conf \
    && ldconfig
ENV PATH=/opt/tritonserver/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
WORKDIR /opt/tritonserver
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh"]
