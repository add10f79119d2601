"""The servers that run natively, at one address in the cluster's network namespace."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

from real_cluster.images import BUILT, LAYOUTS
from real_cluster.programs import node_program
from support.servers import Server, program

LIVE = BUILT / "live"
ADDRESS = "10.77.0.1"
REGISTRY = f"{ADDRESS}:5000"
_CERTIFICATE = LIVE / "certificates" / "apiserver.crt"
_KEY, _TOKENS = LIVE / "accounts.key", LIVE / "tokens.csv"


def write_kubeconfig(path, token, authority=_CERTIFICATE):
    cluster = {"server": f"https://{ADDRESS}:6443", "certificate-authority": str(authority)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "guests", "cluster": cluster}],
        "users": [{"name": "guests", "user": {"token": token}}],
        "contexts": [{"name": "guests", "context": {"cluster": "guests", "user": "guests"}}],
        "current-context": "guests",
    }
    path.write_text(json.dumps(config))


class ControlPlane:
    def __init__(self, network, nodes):
        self._network = network
        self.certificate = _CERTIFICATE
        groups = {"admin": "system:masters", "system:kube-proxy": "proxies"}
        groups |= {f"system:node:{node}": "system:nodes" for node in nodes}
        self.tokens = {user: secrets.token_hex(16) for user in groups}
        lines = (f"{self.tokens[user]},{user},{user},{group}\n" for user, group in groups.items())
        _TOKENS.write_text("".join(lines))
        write_kubeconfig(LIVE / "kubeconfig", self.tokens["admin"])
        curve = ["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", _KEY]
        subprocess.run([program("openssl"), *curve], check=True)

    def servers(self):
        """In the order in which they must start."""
        flags = {"data-dir": LIVE / "etcd"}
        yield self._server(program("etcd"), flags, "ready to serve")
        yield self._api_server()
        client = {"kubeconfig": LIVE / "kubeconfig", "leader-elect": "false", "secure-port": 0}
        yield self._server(program("kube-scheduler"), client, "Starting Kubernetes Scheduler")
        flags = {
            **client,
            "root-ca-file": _CERTIFICATE,
            "service-account-private-key-file": _KEY,
            # An emulated node can be silent for long and still be well.
            "node-monitor-grace-period": "1h",
        }
        yield self._server(program("kube-controller-manager"), flags, "Starting")
        yield self._dns()
        registry = Path(__file__).with_name("registry.py")
        arguments = (registry, LAYOUTS, *REGISTRY.split(":"))
        yield self._server(Path(sys.executable), {}, "Serving", *arguments, name="registry")

    def _api_server(self):
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            "advertise-address": ADDRESS,
            "cert-dir": _CERTIFICATE.parent,
            "service-cluster-ip-range": "10.96.0.0/24",
            "token-auth-file": _TOKENS,
            "authorization-mode": "Node,RBAC",
            "enable-admission-plugins": "NodeRestriction,OwnerReferencesPermissionEnforcement",
            "allow-privileged": "true",
            "service-account-key-file": _KEY,
            "service-account-signing-key-file": _KEY,
            "service-account-issuer": "https://kubernetes.default.svc",
            "kubelet-preferred-address-types": "InternalIP",
            # No kube-proxy runs here, so a webhook is called at its pod's address.
            "enable-aggregator-routing": "true",
        }
        return self._server(program("kube-apiserver"), flags, "Resetting endpoints for master")

    def _dns(self):
        plugin = f"kubernetes cluster.local {{\nkubeconfig {LIVE / 'kubeconfig'}\n}}"
        (LIVE / "Corefile").write_text(f". {{\nbind {ADDRESS}\n{plugin}\n}}\n")
        return self._server(node_program("coredns"), {"conf": LIVE / "Corefile"}, "CoreDNS-")

    def _server(self, path, flags, sign, *arguments, name=None):
        return Server(
            LIVE / f"{name or path.name}.log",
            *(*self._network.prefix, path, *arguments),
            *(f"--{flag}={value}" for flag, value in flags.items()),
            ready=lambda server: sign in server.output(),
        )
