"""The process that holds the cluster. When it ends, however that happens, so does the cluster."""

import shlex
import signal
import sys
from contextlib import ExitStack

from real_cluster.control_plane import ADDRESS, LIVE, ControlPlane
from real_cluster.guests import GUESTS
from support.namespaces import network_namespace
from support.paths import GPUSLEUTH
from support.servers import program


def _write_commands(network):
    """Each runs in the cluster's network, as its administrator."""
    (LIVE / "bin").mkdir()
    commands = {"kubectl": program("kubectl"), "helm": program("helm"), "gpusleuth": GPUSLEUTH}
    settings = [f"KUBECONFIG={LIVE / 'kubeconfig'}", f"KUBECACHEDIR={LIVE / 'kubectl'}"]
    for name, path in {**commands, "in-cluster": "env"}.items():
        command = shlex.join([*network.prefix, "env", *settings, str(path)])
        (LIVE / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (LIVE / "bin" / name).chmod(0o755)


def hold_cluster():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as stack:
        network = stack.enter_context(network_namespace())
        network.run(f"ip address add {ADDRESS}/32 dev lo")
        network.run("tee /proc/sys/net/ipv4/ip_forward", "1")
        control_plane = ControlPlane(network, GUESTS)
        for server in control_plane.servers():
            stack.enter_context(server)
        for guest in GUESTS.values():
            stack.enter_context(guest.server(network, control_plane))
        _write_commands(network)
        print("Started", flush=True)
        signal.pause()


if __name__ == "__main__":
    hold_cluster()
