# Environment variables. Relative paths are resolved from this file's directory.
#   PACKAGE       the output directory of `sentkit package`
#   WORK          the directory that the builder mounts as /work
#   TRITON_IMAGE  the base image of both the builder and the server
#   BIND          the host address of the published ports
#   GPU_COUNT     the number of GPUs of a container, or all. The server has an engine instance on each
name: sentkit

x-build: &build
  context: ..
  dockerfile: build/Dockerfile
  args: [TRITON_IMAGE]

x-server: &server
  build:
    <<: *build
    target: server
    additional_contexts:
      package: ${PACKAGE:-../package}
  # Triton has no authentication, so the ports are published on loopback by default.
  ports:
    - ${BIND:-127.0.0.1}:8001:8001
    - ${BIND:-127.0.0.1}:8002:8002
  shm_size: 1gb
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  restart: unless-stopped
  stop_grace_period: 45s

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - { driver: nvidia, count: "${GPU_COUNT:-1}", capabilities: [gpu] }

services:
  cpu:
    <<: *server
    profiles: [cpu]

  gpu:
    <<: *server
    profiles: [gpu]
    deploy: *gpu

  builder:
    profiles: [builder]
    build:
      <<: *build
      target: builder
    init: true
    environment:
      # The container's home directory is discarded, and `train` stores a model's posts here.
      SENTKIT_DATA_HOME: /work/.sentkit-data
    volumes:
      # By default, Docker would create a missing directory with root as its owner.
      - type: bind
        source: ${WORK:-..}
        target: /work
        bind: { create_host_path: false }
    deploy: *gpu
