"""A node: a QEMU guest on a tap interface, with its settings and logs in a shared folder."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from real_cluster.control_plane import ADDRESS, LIVE, REGISTRY, write_kubeconfig
from real_cluster.disks import HOST_DISK, INITRAMFS, KERNEL, ROOT_DISK
from support.servers import Server

# CPU 1 gets only what asks for it, as under the kubelet's static CPU policy.
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 net.ifnames=0 isolcpus=1 irqaffinity=0 "
    "mitigations=off tsc=reliable nowatchdog init_on_alloc=0 cryptomgr.notests audit=0 "
    "transparent_hugepage=never rcupdate.rcu_cpu_stall_suppress=1"
)
_CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{REGISTRY}/library/busybox:stable"
disable_apparmor = true
stats_collect_period = 120
cni.bin_dir = "/usr/lib/cni"
cni.conf_dir = "/cluster/cni"
registry.mirrors."{REGISTRY}".endpoint = ["http://{REGISTRY}"]
registry.mirrors."docker.io".endpoint = ["http://{REGISTRY}"]
[timeouts]
"io.containerd.timeout.shim.cleanup" = "120s"
"io.containerd.timeout.shim.load" = "120s"
"io.containerd.timeout.shim.shutdown" = "120s"
"io.containerd.timeout.task.state" = "120s"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "runtimeRequestTimeout": "30m",
    "nodeStatusUpdateFrequency": "30s",
    "nodeLeaseDurationSeconds": 240,
    # Saves measuring disks, at the price of a complaint in the log.
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "volumeStatsAggPeriod": "-1s",
}


@dataclass(frozen=True)
class Guest:
    name: str
    number: int

    @property
    def address(self):
        return f"10.77.{self.number}.2"

    @property
    def folder(self):
        """The guest's /cluster."""
        return LIVE / self.name

    def server(self, network, control_plane):
        gateway, pods = f"10.77.{self.number}.1", f"10.244.{self.number}.0/24"
        network.run(f"ip tuntap add {self.name} mode tap")
        network.run(f"ip address add {gateway}/24 dev {self.name}")
        network.run(f"ip link set {self.name} up")
        network.run(f"ip route add {pods} via {self.address}")
        self._write_files(control_plane, pods)
        settings = f"NODE={self.name} ADDRESS={self.address} GATEWAY={gateway}"
        return Server(
            LIVE / f"{self.name}.log",
            *network.prefix,
            # Westmere has all that NumPy needs. Emulated AVX is slower than none.
            *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "Westmere,+rdrand"),
            *("-smp", 2, "-m", "4G", "-nodefaults", "-display", "none", "-no-reboot"),
            *("-serial", "stdio", "-kernel", KERNEL, "-initrd", INITRAMFS),
            *("-append", f"{_KERNEL_ARGUMENTS} {settings}"),
            *("-drive", f"file={ROOT_DISK},format=raw,if=virtio,snapshot=on"),
            *("-drive", f"file={HOST_DISK},format=raw,if=virtio,readonly=on"),
            *("-virtfs", f"local,path={self.folder},mount_tag=cluster,security_model=none"),
            *("-nic", f"tap,ifname={self.name},script=no,downscript=no,model=virtio-net-pci"),
            env={"TMPDIR": str(LIVE)},
            ready=lambda server: True,
        )

    def _write_files(self, control_plane, pods):
        (self.folder / "cni").mkdir(parents=True)
        for script in ("node-init", "adopt-layers"):
            shutil.copy(Path(__file__).with_name(script), self.folder)
        shutil.copy(control_plane.certificate, self.folder / "ca.crt")
        users = {"kubelet": f"system:node:{self.name}", "kube-proxy": "system:kube-proxy"}
        for name, user in users.items():
            write_kubeconfig(
                self.folder / f"{name}.kubeconfig", control_plane.tokens[user], "ca.crt"
            )
        bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True}
        bridge["ipam"] = {"type": "host-local", "subnet": pods}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        (self.folder / "cni" / "pods.conflist").write_text(json.dumps(network))
        (self.folder / "kubelet.json").write_text(json.dumps(_KUBELET))
        (self.folder / "containerd.toml").write_text(_CONTAINERD)


GUESTS = {guest.name: guest for guest in (Guest("node-a", 1), Guest("node-b", 2))}
