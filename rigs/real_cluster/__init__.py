"""A Kubernetes cluster with real kubelets in QEMU guests, for `make test-cluster`.

Emulation is slow, so only what must be on a node runs in a guest: the kubelet, containerd,
kube-proxy and the pods. The control plane, DNS and a registry run natively, in a network namespace
that they share with the guests' interfaces. The machine's own network is untouched.
"""
