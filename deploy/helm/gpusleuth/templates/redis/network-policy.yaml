{{- if and .Values.networkPolicy.enabled (not (trim .Values.controller.redis)) -}}
{{ include "gpusleuth.networkPolicy" (list . "redis") }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels:
              {{- include "gpusleuth.selector" (list . "controller") | nindent 14 }}
{{- end }}
