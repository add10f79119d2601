# Kubeflow Trainer. The annotation goes in the runtime, and then covers every TrainJob that uses it.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: monitored-torch
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                metadata:
                  annotations: {gpusleuth.io/monitor: "true"}
                spec:
                  containers:
                    - name: node
                      image: docker.io/pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
                      volumeMounts: [{name: example, mountPath: /example}]
                  volumes: [{name: example, configMap: {name: train}}]
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: train}
spec:
  runtimeRef: {kind: TrainingRuntime, name: monitored-torch}
  trainer:
    numNodes: 2
    command: [torchrun, /example/train.py]
    resourcesPerNode: {limits: {nvidia.com/gpu: 1}}
