{{- $controller := list . "controller" -}}
# It never holds up a drain, even with one replica or a broken one.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpusleuth.metadata" $controller | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpusleuth.selector" $controller | nindent 6 }}
