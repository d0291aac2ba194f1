{{- /* Also the selector of the stable pods. A Deployment's selector is immutable, so these labels never change. */}}
{{- define "sentkit.labels" -}}
app.kubernetes.io/name: sentkit
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* Disjoint from the stable pods' selector, so that the autoscaler does not count the canary's pods. */}}
{{- define "sentkit.canaryLabels" -}}
app.kubernetes.io/name: sentkit-canary
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* Selects the stable and the canary pods. */}}
{{- define "sentkit.sharedLabels" -}}
app.kubernetes.io/part-of: sentkit
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* The pods that receive requests. */}}
{{- define "sentkit.servingLabels" -}}
{{- include (.Values.canary.image | empty | ternary "sentkit.labels" "sentkit.sharedLabels") . }}
{{- end }}

{{- define "sentkit.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary .Release.Name "" .Values.serviceAccount.create) }}
{{- end }}
