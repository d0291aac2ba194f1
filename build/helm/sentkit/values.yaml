# values.schema.json rejects any other key.

# The `server` image of build/Dockerfile. Give each release its own tag.
image: example.com/sentkit-server:set-me
imagePullPolicy: ""
imagePullSecrets: []

replicas: 2
gpu: false
# With `gpu`. Each GPU gets an engine instance. The cluster needs this many for each of `replicas` or `maxReplicas`.
gpusPerPod: 1
# Overrides the Deployment's maxSurge and maxUnavailable. They default to 1 and 0, or to 0 and 1 with `gpu`.
rollingUpdate: {}
# Match `sentkit package --cpus`. The engine's threads follow the limit.
cpus: 4
memory: 4Gi
sharedMemory: 1Gi
# `requests`, `limits` and `claims`. A limit here overrides the one from `cpus`, `memory` or `gpusPerPod`.
resources: {}

canary:
  # A second image, whose pods join the same service. They get canary.replicas / (all replicas) of the requests.
  image: ""
  replicas: 1

autoscaling:
  # Needs an adapter that serves the metric: see docs/deployment.md. It does not scale the canary.
  enabled: false
  maxReplicas: 10
  metric: sentkit_queue_milliseconds
  queueMilliseconds: 50

tls:
  # A secret with tls.crt and tls.key. With `mutual`, also ca.crt, which must have signed the clients' certificates.
  # It applies to gRPC and REST.
  secretName: ""
  mutual: false

rest:
  # Inference on port 8000.
  enabled: false

# With false, Triton owns the gRPC port: that allows streaming and compression, and a message of up to 2 GiB.
grpcGateway: true

# Flags for Triton, such as --log-verbose=1.
extraArgs: []
# These have the format of the container's and the pod's fields of the same name.
env: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []

service:
  annotations: {}
  labels: {}

serviceAccount:
  # With `create`, the name defaults to that of the Helm release. Without it, `name` selects an existing account.
  create: false
  name: ""
  annotations: {}
  automount: false

serviceMonitor:
  # Needs the Prometheus Operator. It replaces the pods' prometheus.io annotations.
  enabled: false
  labels: {}
  interval: ""
  scrapeTimeout: ""
  relabelings: []
  metricRelabelings: []

prometheusRule:
  # The alerts of files/alerts.yaml, for the Prometheus Operator. See docs/observability.md.
  enabled: false
  labels: {}
  # PromQL matchers for these pods' series, on the labels namespace and job. By default, those of the ServiceMonitor.
  selector: ""
  # The p99 above which SentkitHighLatency fires.
  latencySeconds: 1
  disabledAlerts: []

dashboard:
  # files/dashboard.json in a ConfigMap, for Grafana's sidecar. It shows all namespaces, so enable it only once.
  enabled: false
  labels: { grafana_dashboard: "1" }
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

podAnnotations: {}
podLabels: {}
# Merged over the defaults: uid 1000, a read-only root and no capabilities. A null removes a default.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

nodeSelector: {}
tolerations: []
affinity: {}
# Replaces the default, which prefers a different node for each pod.
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
