{{- $agent := list . "agent" -}}
{{ include "gpusleuth.account" $agent }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpusleuth.clusterMetadata" $agent | nindent 2 }}
rules:
  - apiGroups: [gpusleuth.io]
    resources: [monitoredjobs]
    verbs: [list, watch]
---
{{ include "gpusleuth.clusterRoleBinding" $agent }}
