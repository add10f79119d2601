apiVersion: v2
name: gpusleuth
description: Says which rank of a GPU job is slow, on which node, and why, with no change to the job.
type: application
version: 0.1.0
appVersion: 0.1.0
# For selectable fields. The suffix admits vendors' versions, such as 1.31.2-gke.100.
kubeVersion: ">=1.31.0-0"
keywords: [gpu, ebpf, pytorch, nccl, observability]
