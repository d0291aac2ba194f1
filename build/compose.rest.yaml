# Adds REST for inference, on port 8000: docker compose -f build/compose.yaml -f build/compose.rest.yaml up cpu
x-rest: &rest
  command: [--rest-address=0.0.0.0]
  ports:
    - ${BIND:-127.0.0.1}:8000:8000

services:
  cpu: *rest
  gpu: *rest
