{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpusleuth.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "gpusleuth.text" (merge (include "gpusleuth.labels" (list . "metrics") | fromYaml) (.Values.podMonitor.labels | default dict)) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- omit (include "gpusleuth.selector" (list . "any") | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      # A metric's namespace and job are those of the monitored job, not of the scraped pod.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
{{- end }}
