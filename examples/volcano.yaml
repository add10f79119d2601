apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: train}
spec:
  schedulerName: volcano
  minAvailable: 2
  plugins: {env: [], svc: []}
  tasks:
    - name: worker
      replicas: 2
      template:
        metadata:
          annotations: {gpusleuth.io/monitor: "true"}
        spec:
          restartPolicy: Never
          containers:
            - name: train
              image: docker.io/pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
              command:
                - torchrun
                - --nnodes=2
                - --node-rank=$(VC_TASK_INDEX)
                - --master-addr=train-worker-0.train
                - /example/train.py
              resources: {limits: {nvidia.com/gpu: 1}}
              volumeMounts: [{name: example, mountPath: /example}]
          volumes: [{name: example, configMap: {name: train}}]
