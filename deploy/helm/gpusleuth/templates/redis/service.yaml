{{- if not (trim .Values.controller.redis) -}}
{{- $redis := list . "redis" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "gpusleuth.metadata" $redis | nindent 2 }}
spec:
  selector:
    {{- include "gpusleuth.selector" $redis | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
