# Another tenant's pod, which takes the CPU that the rank on node-b is pinned to.
apiVersion: v1
kind: Pod
metadata: {name: miner, namespace: default}
spec:
  nodeName: node-b
  terminationGracePeriodSeconds: 1
  containers:
    - name: miner
      image: busybox:stable
      command: [taskset, -c, "1", sh, -c, "while :; do :; done"]
      resources: {requests: {cpu: 900m}}
