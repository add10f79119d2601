{{/* Each takes (list $ COMPONENT), but for the last. */}}

{{- define "gpusleuth.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpusleuth.metadata" . | nindent 2 }}
{{- end -}}

{{- define "gpusleuth.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpusleuth.name" (first .) }}-{{ last . }}
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end -}}

{{- define "gpusleuth.clusterRoleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpusleuth.clusterMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "gpusleuth.name" (first .) }}-{{ last . }}
{{ include "gpusleuth.subjects" . }}
{{- end -}}

{{- define "gpusleuth.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpusleuth.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "gpusleuth.name" (first .) }}-{{ last . }}
{{ include "gpusleuth.subjects" . }}
{{- end -}}

{{- define "gpusleuth.networkPolicy" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpusleuth.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gpusleuth.selector" . | nindent 6 }}
{{- end -}}

{{/* Takes $. An ingress rule for /metrics; a kubelet's probes need none. */}}
{{- define "gpusleuth.scrapers" -}}
- ports: [{port: 7448}]
  from:
    {{- prepend (.Values.networkPolicy.metricsFrom | default list) (dict "podSelector" dict) | toYaml | nindent 4 }}
{{- end -}}
