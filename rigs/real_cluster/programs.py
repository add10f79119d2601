"""Programs from conda-forge that only this cluster needs, kept apart from `make test`'s."""

from support.servers import installed

NODE_PACKAGES = ("kubernetes-node==1.34.3", "coredns==1.8.4")


def node_program(name):
    return installed("node-programs", NODE_PACKAGES) / "bin" / name
