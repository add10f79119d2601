apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: train}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: train}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  serviceName: train
  selector: {matchLabels: {app: train}}
  template:
    metadata:
      annotations: {gpusleuth.io/monitor: "true"}
      labels: {app: train}
    spec:
      containers:
        - name: train
          image: docker.io/pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(INDEX)
            - --master-addr=train-0.train
            - /example/train.py
          env:
            - name: INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: example, mountPath: /example}]
      volumes: [{name: example, configMap: {name: train}}]
