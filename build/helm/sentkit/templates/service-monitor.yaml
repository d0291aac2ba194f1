{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson (merge (include "sentkit.labels" . | fromYaml) (.Values.serviceMonitor.labels | default dict)) }}
spec:
  selector:
    matchLabels: {{- include "sentkit.labels" . | nindent 6 }}
  podTargetLabels: [track]
  endpoints:
    - port: metrics
      {{- range $key := list "interval" "scrapeTimeout" "relabelings" "metricRelabelings" }}
      {{- with get $.Values.serviceMonitor $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
{{- end }}
