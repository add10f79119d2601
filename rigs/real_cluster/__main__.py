"""`make demo-cluster` and `make stop-cluster`. Usage: python -m real_cluster start|stop"""

import sys

from real_cluster import cluster, workloads
from real_cluster.control_plane import LIVE


def demonstrate():
    cluster.build()
    cluster.start()
    workloads.install()
    workloads.start_job()
    workloads.await_release()
    workloads.await_model()
    print(cluster.kubectl("get", "pods,monitoredjobs", "--all-namespaces"))
    print(f"""The cluster stays up until `make stop-cluster`. To explore it, as root:
  export PATH={LIVE / "bin"}:$PATH
  kubectl apply -f {workloads.NEIGHBOUR}
  kubectl get gpuanomalies -n {workloads.TENANT} --watch""")


actions = {("start",): demonstrate, ("stop",): cluster.stop}
try:
    actions.get(tuple(sys.argv[1:]), lambda: sys.exit(__doc__))()
except AssertionError as error:
    sys.exit(f"{error}\nThe logs are in {LIVE}.")
