{{- $controller := list . "controller" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "gpusleuth.metadata" $controller | nindent 2 }}
spec:
  selector:
    {{- include "gpusleuth.selector" $controller | nindent 4 }}
  ports:
    - {name: grpc, port: 7447, targetPort: grpc, appProtocol: tls}
