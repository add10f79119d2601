"""The release and the job, as docs/install.md has a newcomer make them."""

from pathlib import Path

import yaml

from real_cluster.cluster import items, kubectl, run, say, table, wait_for
from real_cluster.control_plane import REGISTRY
from real_cluster.guests import GUESTS
from support.charts import CHART
from support.paths import ROOT
from support.released import released_chart

HOME, TENANT = "gpusleuth", "team"
RELEASE = ("gpusleuth", CHART, "--namespace", HOME, "--timeout", "30m")
IMAGE = ("--set", f"image.repository={REGISTRY}/gpusleuth")
NEIGHBOUR = Path(__file__).with_name("neighbour.yaml")


def install():
    say("helm install")
    run("helm", "install", *RELEASE, "--create-namespace", *IMAGE)


def install_last_release():
    say("helm install of the last release")
    image = f"--set=image.repository={REGISTRY}/released"
    run("helm", "install", "gpusleuth", released_chart(), *RELEASE[2:], "--create-namespace", image)


def upgrade(*options):
    say("helm upgrade")
    kubectl("apply", "--server-side", "--force-conflicts", "-f", ROOT / "crds")
    run("helm", "upgrade", *RELEASE, "--reset-then-reuse-values", *IMAGE, *options)
    await_release()


def await_release():
    for name in kubectl("get", "deploy,sts,ds", "-n", HOME, "-o", "name").split():
        say(f"Waiting for {name}")
        kubectl("rollout", "status", name, "-n", HOME, "--timeout", "30m")


def _fit_to_guests(pod):
    """No GPU, the host's PyTorch, a model that emulation can train, and one rank to a node."""
    [container] = pod["containers"]
    container["image"] = f"{REGISTRY}/python"
    container["resources"] = {"requests": {"cpu": "100m"}}
    torchrun = ["python3", "-m", "torch.distributed.run", "--monitor-interval=5"]
    container["command"][:1] = ["taskset", "-c", "1", *torchrun]
    variables = {"PYTHONPATH": "/torch", "WIDTH": "96", "PAUSE_SECONDS": "0.3"}
    container["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    container["volumeMounts"].append({"name": "torch", "mountPath": "/torch", "readOnly": True})
    pod["volumes"].append({"name": "torch", "hostPath": {"path": "/opt/host/python"}})
    pod["securityContext"] = {"runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
    container["env"].append({"name": "USER", "value": "trainer"})
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
    pod["affinity"] = {
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
    }


def start_job(*, by_namespace=False):
    service, job = yaml.safe_load_all((ROOT / "examples/job.yaml").read_text())
    _fit_to_guests(job["spec"]["template"]["spec"])
    kubectl("create", "namespace", TENANT)
    if by_namespace:
        template = job["spec"]["template"]
        del template["metadata"]["annotations"]["gpusleuth.io/monitor"]
        as_on_a_gpu = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}
        template["spec"]["containers"][0]["env"].append(as_on_a_gpu)
        template["spec"]["tolerations"] = [{"operator": "Exists"}]
        kubectl("label", "namespace", TENANT, "gpusleuth.io/monitor=true")
    kubectl("create", "configmap", "train", "-n", TENANT, "--from-file", ROOT / "examples/train.py")
    kubectl("apply", "-n", TENANT, "-f", "-", stdin=yaml.safe_dump_all([service, job]))


def await_model():
    def is_ready():
        rows = table("monitoredjobs", "-n", TENANT)
        return [(row["RANKS"], row["MODEL"]) for row in rows] == [("2/2", "Ready")]

    wait_for(is_ready, "the model to learn the job")


def ranks():
    """Each node's rank and pod."""
    found = {
        pod["spec"]["nodeName"]: (
            pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"],
            pod["metadata"]["name"],
        )
        for pod in items("pods", "-n", TENANT, "-l", "batch.kubernetes.io/job-name=train")
    }
    assert found.keys() == GUESTS.keys()
    return found
