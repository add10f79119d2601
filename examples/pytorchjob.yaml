# Kubeflow's training operator. Annotate the template of each kind of replica.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: train}
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      template: &pod
        metadata:
          annotations: {gpusleuth.io/monitor: "true"}
        spec:
          containers:
            - name: pytorch
              image: docker.io/pytorch/pytorch:2.6.0-cuda12.4-cudnn9-runtime
              command: [torchrun, /example/train.py]
              resources: {limits: {nvidia.com/gpu: 1}}
              volumeMounts: [{name: example, mountPath: /example}]
          volumes: [{name: example, configMap: {name: train}}]
    Worker:
      replicas: 1
      template: *pod
