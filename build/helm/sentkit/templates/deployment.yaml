{{- include "sentkit.deployment" (dict "Values" .Values "Release" .Release "track" "stable") }}
