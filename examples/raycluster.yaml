# KubeRay. A whole RayCluster is one job, so give each training run its own, as a RayJob does.
# Ranks appear once you submit a Ray Train job. The head runs none, and needs no annotation.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: train}
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers: [{name: ray-head, image: "docker.io/rayproject/ray:2.46.0-gpu"}]
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        metadata:
          annotations: {gpusleuth.io/monitor: "true"}
        spec:
          containers:
            - name: ray-worker
              image: docker.io/rayproject/ray:2.46.0-gpu
              resources: {limits: {nvidia.com/gpu: 1}}
