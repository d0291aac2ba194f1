{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- if not (or $values.selector .Values.serviceMonitor.enabled) }}
{{- fail "prometheusRule.enabled needs serviceMonitor.enabled, or a prometheusRule.selector that matches the pods' series." }}
{{- end }}
{{- /* Unscoped, the rules of two Helm releases would record the same series and send each alert twice. */}}
{{- $selector := $values.selector | default (printf "namespace=%q, job=%q" .Release.Namespace .Release.Name) }}
{{- $groups := (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $unknownAlerts := $values.disabledAlerts | default list }}
{{- range $group := $groups }}
{{- $rules := list }}
{{- range $rule := $group.rules }}
{{- $expression := regexReplaceAllLiteral `job!=""|job=~"\.\*sentkit\.\*"` $rule.expr $selector }}
{{- $alert := $rule.alert | default "" }}
{{- if eq $alert "SentkitHighLatency" }}
{{- $expression = replace "> 1.0" (printf "> %v" $values.latencySeconds) $expression }}
{{- end }}
{{- if not (has $alert ($values.disabledAlerts | default list)) }}
{{- $rules = append $rules (set $rule "expr" $expression) }}
{{- end }}
{{- $unknownAlerts = without $unknownAlerts $alert }}
{{- end }}
{{- $_ := set $group "rules" $rules }}
{{- end }}
{{- with $unknownAlerts }}
{{- fail (printf "prometheusRule.disabledAlerts has %s, which files/alerts.yaml does not define." (join ", " .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson (merge (include "sentkit.labels" . | fromYaml) ($values.labels | default dict)) }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
