# Kubeflow's MPI operator. The ranks run in the workers, so the launcher needs no annotation.
# Use an image of your own with PyTorch, Open MPI and sshd.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata: {name: train}
spec:
  slotsPerWorker: 1
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: registry.example.com/pytorch-mpi
              command: [sh, -c]
              args:
                - >-
                  mpirun --allow-run-as-root -np 2 -x MASTER_ADDR=train-worker-0.train
                  -x MASTER_PORT=29500 python /example/train.py
    Worker:
      replicas: 2
      template:
        metadata:
          annotations: {gpusleuth.io/monitor: "true"}
        spec:
          containers:
            - name: worker
              image: registry.example.com/pytorch-mpi
              resources: {limits: {nvidia.com/gpu: 1}}
              volumeMounts: [{name: example, mountPath: /example}]
          volumes: [{name: example, configMap: {name: train}}]
