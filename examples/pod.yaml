# To make one job of several bare pods, also give each the annotation gpusleuth.io/job: NAME.
apiVersion: v1
kind: Pod
metadata:
  name: train
  annotations: {gpusleuth.io/monitor: "true"}
spec:
  restartPolicy: Never
  containers:
    - name: train
      image: docker.io/pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
      command: [torchrun, --standalone, /example/train.py]
      resources: {limits: {nvidia.com/gpu: 1}}
      volumeMounts: [{name: example, mountPath: /example}]
  volumes: [{name: example, configMap: {name: train}}]
