# Each group is a job of its own: train-0, train-1 and so on.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: train}
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # The leader uses this too. If you add a leaderTemplate, annotate it as well.
    workerTemplate:
      metadata:
        annotations: {gpusleuth.io/monitor: "true"}
      spec:
        containers:
          - name: train
            image: docker.io/pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
            command:
              - torchrun
              - --nnodes=2
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - /example/train.py
            resources: {limits: {nvidia.com/gpu: 1}}
            volumeMounts: [{name: example, mountPath: /example}]
        volumes: [{name: example, configMap: {name: train}}]
