{{- /* Takes a dict with the chart's Values and Release, and the track: "stable" or "canary". */}}
{{- define "sentkit.deployment" }}
{{- $isCanary := eq .track "canary" }}
{{- $selector := include (ternary "sentkit.canaryLabels" "sentkit.labels" $isCanary) . | fromYaml }}
{{- $podLabels := merge (dict "track" .track) $selector (include "sentkit.sharedLabels" . | fromYaml) }}
{{- range $key, $_ := .Values.podLabels }}
{{- if hasKey $podLabels $key }}
{{- fail (printf "podLabels has %s, which the chart sets. Use another key." $key) }}
{{- end }}
{{- end }}
{{- $podAnnotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- if not .Values.serviceMonitor.enabled }}
{{- $podAnnotations = merge $podAnnotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8002") }}
{{- end }}
{{- $limits := dict "cpu" (toString .Values.cpus) "memory" .Values.memory }}
{{- if .Values.gpu }}
{{- $_ := set $limits "nvidia.com/gpu" (.Values.gpusPerPod | default 1) }}
{{- end }}
{{- $resources := mergeOverwrite (dict "limits" $limits) (deepCopy (.Values.resources | default dict)) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}{{ ternary "-canary" "" $isCanary }}
  labels: {{ toJson $selector }}
spec:
  {{- if $isCanary }}
  replicas: {{ .Values.canary.replicas }}
  {{- else if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- /* A surge pod stays Pending on a cluster with no free GPU, so an old GPU pod terminates first. */}}
  {{- $rollingUpdate := dict "maxSurge" (ternary 0 1 .Values.gpu) "maxUnavailable" (ternary 1 0 .Values.gpu) }}
  {{- range $key, $value := .Values.rollingUpdate }}
  {{- $_ := set $rollingUpdate $key $value }}
  {{- end }}
  strategy:
    rollingUpdate: {{ toJson $rollingUpdate }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson (merge $podLabels (.Values.podLabels | default dict)) }}
      annotations: {{ toJson $podAnnotations }}
    spec:
      {{- with include "sentkit.serviceAccountName" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: {{ .Values.serviceAccount.automount }}
      terminationGracePeriodSeconds: 60
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- else }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
      {{- end }}
      containers:
        - name: triton
          image: {{ ternary .Values.canary.image .Values.image $isCanary | quote }}
          {{- range $key := list "imagePullPolicy" "env" "envFrom" "securityContext" }}
          {{- with get $.Values $key }}
          {{ $key }}: {{ toJson . }}
          {{- end }}
          {{- end }}
          args:
            # The first two are the image's defaults. An image with no gateway would otherwise expose all of HTTP.
            - --http-address=127.0.0.1
            - --metrics-address=0.0.0.0
            {{- if .Values.rest.enabled }}
            - --rest-address=0.0.0.0
            {{- end }}
            {{- if not .Values.grpcGateway }}
            - --grpc-gateway=false
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --grpc-use-ssl=true
            - --grpc-server-cert=/tls/tls.crt
            - --grpc-server-key=/tls/tls.key
            {{- if .Values.tls.mutual }}
            - --grpc-use-ssl-mutual=true
            - --grpc-root-cert=/tls/ca.crt
            {{- end }}
            {{- else if .Values.tls.mutual }}
            {{- fail "tls.mutual needs tls.secretName" }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
            {{- if .Values.rest.enabled }}
            - { name: http, containerPort: 8000 }
            {{- end }}
          resources: {{ toJson $resources }}
          startupProbe:
            exec: { command: [python3, /models/healthcheck.py, golden] }
            periodSeconds: 5
            timeoutSeconds: 65
            failureThreshold: 60
          readinessProbe:
            exec: { command: [python3, /models/healthcheck.py, live] }
            periodSeconds: 5
            timeoutSeconds: 65
            failureThreshold: 2
          livenessProbe:
            exec: { command: [python3, /models/healthcheck.py, live] }
            periodSeconds: 10
            timeoutSeconds: 65
            failureThreshold: 3
          lifecycle:
            # Triton keeps serving until the pod's address is removed from DNS.
            preStop:
              exec: { command: [sleep, "10"] }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.tls.secretName }}
            - { name: tls, mountPath: /tls, readOnly: true }
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: {{ .Values.sharedMemory }} }
        - name: tmp
          emptyDir: {}
        {{- if .Values.tls.secretName }}
        - name: tls
          secret: { secretName: {{ .Values.tls.secretName | quote }} }
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
