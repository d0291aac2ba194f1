{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ toJson (merge (include "sentkit.labels" . | fromYaml) (.Values.dashboard.labels | default dict)) }}
  {{- with .Values.dashboard.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
data:
  sentkit.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
