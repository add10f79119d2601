# Two ranks, with nothing but Kubernetes.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      annotations: {gpusleuth.io/monitor: "true"}
    spec:
      restartPolicy: Never
      subdomain: train
      containers:
        - name: train
          image: docker.io/pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - /example/train.py
          resources: {limits: {nvidia.com/gpu: 1}}
          volumeMounts: [{name: example, mountPath: /example}]
      volumes: [{name: example, configMap: {name: train}}]
