{{- $viewer := list . "viewer" -}}
# Whoever may view a namespace may read its findings. `edit` and `admin` include `view`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "gpusleuth.name" . }}-viewer
  labels:
    {{- include "gpusleuth.labels" $viewer | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [gpusleuth.io]
    resources: [gpuanomalies, incidentrecordings, jobpaces, monitoredjobs]
    verbs: [get, list, watch]
