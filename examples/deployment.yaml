# All of a Deployment's pods are one job.
apiVersion: apps/v1
kind: Deployment
metadata: {name: train}
spec:
  selector: {matchLabels: {app: train}}
  template:
    metadata:
      annotations: {gpusleuth.io/monitor: "true"}
      labels: {app: train}
    spec:
      containers:
        - name: train
          image: docker.io/pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
          command: [torchrun, --standalone, /example/train.py]
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: example, mountPath: /example}]
      volumes: [{name: example, configMap: {name: train}}]
