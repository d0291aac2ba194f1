# Headless: with a cluster IP, a client's gRPC connection would send every request to one pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson (merge (include "sentkit.labels" . | fromYaml) (.Values.service.labels | default dict)) }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  clusterIP: None
  selector: {{- include "sentkit.servingLabels" . | nindent 4 }}
  ports:
    - { name: grpc, port: 8001, targetPort: grpc }
    - { name: metrics, port: 8002, targetPort: metrics }
    {{- if .Values.rest.enabled }}
    - { name: http, port: 8000, targetPort: http }
    {{- end }}
