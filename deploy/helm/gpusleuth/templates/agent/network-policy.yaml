{{- if .Values.networkPolicy.enabled -}}
{{ include "gpusleuth.networkPolicy" (list . "agent") }}
  policyTypes: [Ingress]
  ingress:
    {{- include "gpusleuth.scrapers" . | nindent 4 }}
{{- end }}
