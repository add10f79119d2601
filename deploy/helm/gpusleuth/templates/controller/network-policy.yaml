{{- if .Values.networkPolicy.enabled -}}
{{ include "gpusleuth.networkPolicy" (list . "controller") }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7447}]
      from:
        - podSelector:
            matchLabels:
              {{- include "gpusleuth.selector" (list . "agent") | nindent 14 }}
    {{- include "gpusleuth.scrapers" . | nindent 4 }}
{{- end }}
