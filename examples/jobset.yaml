apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: train}
spec:
  replicatedJobs:
    - name: workers
      template:
        spec:
          completions: 2
          parallelism: 2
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
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=train-workers-0-0.train
                    - /example/train.py
                  resources: {limits: {nvidia.com/gpu: 1}}
                  volumeMounts: [{name: example, mountPath: /example}]
              volumes: [{name: example, configMap: {name: train}}]
