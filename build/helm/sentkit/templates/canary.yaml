{{- if .Values.canary.image }}
{{- /* Pods from chart 0.2 lack the label that the service selects beside a canary, and would get no requests. */}}
{{- with lookup "apps/v1" "Deployment" .Release.Namespace .Release.Name }}
{{- if not (hasKey .spec.template.metadata.labels "app.kubernetes.io/part-of") }}
{{- fail "The running pods are from an older chart. Upgrade without canary.image first, and set it after the rollout." }}
{{- end }}
{{- end }}
{{- include "sentkit.deployment" (dict "Values" .Values "Release" .Release "track" "canary") }}
{{- end }}
