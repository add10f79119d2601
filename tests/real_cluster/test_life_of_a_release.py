"""From `helm install` to `helm uninstall`, on real kubelets. Each test goes on from the last."""

import json
import re
import shutil
from pathlib import Path

import pytest

from real_cluster import cluster, workloads
from real_cluster.cluster import attempt, items, kubectl, on_node, run, table, wait_for
from real_cluster.control_plane import LIVE
from real_cluster.guests import GUESTS
from real_cluster.workloads import HOME, IMAGE, RELEASE, TENANT
from support import patches
from support.children import child
from support.paths import ROOT

pytestmark = [pytest.mark.long, pytest.mark.real_cluster, pytest.mark.timeout(0)]


@pytest.fixture(scope="module", autouse=True)
def guests():
    cluster.build()
    cluster.start()
    try:
        yield
    finally:
        _save_logs()
        cluster.stop()


def _save_logs():
    texts = [attempt("kubectl", "get", "pods,events,gpusleuth", "-A", "-o", "wide").stdout]
    ours = ("-n", HOME, "-l", "app.kubernetes.io/name=gpusleuth")
    texts.append(attempt("kubectl", "logs", *ours, "--prefix", "--tail=-1").stdout)
    (LIVE / "pods.log").write_text("\n".join(texts))
    print(f"The logs are in {LIVE}.")


def rank_pid(node):
    """On the node, found without gpusleuth's help."""
    processes = on_node(node, "busybox ps")
    [pid] = re.findall(r"^ *(\d+) .*python3 -u /example/train\.py", processes, re.MULTILINE)
    return int(pid)


def patched_pages(node):
    script = Path(shutil.copy(patches.__file__, GUESTS[node].folder)).name
    python = f"nsenter -t {rank_pid(node)} -m -p python3 -"
    rank = "int(open('/tmp/train.pid').read())"
    call = f'echo "print(patched_pages({rank}))"'
    return int(on_node(node, f"{{ cat /cluster/{script}; {call}; }} | {python}"))


def last_step():
    _, pod = workloads.ranks()["node-a"]
    return int(re.findall(r"step (\d+)", kubectl("logs", "-n", TENANT, pod))[-1])


def active_rows():
    rows = table("gpuanomalies", "-n", TENANT, "-o", "wide")
    return [row for row in rows if row["PHASE"] == "Active"]


def await_calm():
    """Emulation on a shared machine slows the job of its own accord now and then."""
    wait_for(lambda: not active_rows(), "no finding to be active")


def who(row):
    return tuple(row[column] for column in ("JOB", "CAUSE", "NODE", "RANK", "POD"))


def finding(row):
    return json.loads(kubectl("get", "gpuanomaly", row["NAME"], "-n", TENANT, "-o", "json"))


def uids(kind, namespace):
    return {item["metadata"]["uid"] for item in items(kind, "-n", namespace)}


def generated_secrets():
    found = items("secrets", "-n", HOME, "-l", "app.kubernetes.io/managed-by=gpusleuth-operator")
    return {secret["metadata"]["name"]: secret["data"] for secret in found}


def assert_no_restarts(namespace):
    assert {row["RESTARTS"] for row in table("pods", "-n", namespace)} == {"0"}


def test_it_installs_with_only_the_images_name_and_passes_helm_test():
    assert "kubectl get gpuanomalies" in workloads.install()
    workloads.start_job()
    workloads.await_release()
    report = run("helm", "test", "gpusleuth", "-n", HOME, "--logs", "--timeout", "15m")
    assert "work together" in report
    assert_no_restarts(HOME)


def test_only_the_agent_is_root_and_the_image_has_no_compiler_or_pytorch():
    def inside(workload, script):
        return kubectl("exec", "-n", HOME, workload, "--", "sh", "-c", script).strip()

    others = ("deploy/gpusleuth-controller", "deploy/gpusleuth-operator", "sts/gpusleuth-redis")
    assert [inside(workload, "id -u") for workload in others] == ["65532"] * 3
    packages = "/opt/gpusleuth/lib/python3*/site-packages"
    tools = "for tool in cc gcc clang pip; do command -v $tool; done"
    names = inside("ds/gpusleuth-agent", f"{tools}; id -u; ls {packages}").split()
    assert names[0] == "0"
    assert "gpusleuth_agent" in names
    assert not {"torch", "ziglang", "grpc_tools", "pip"} & set(names)


def test_the_annotated_job_is_probed_on_both_nodes_and_learned():
    workloads.await_model()
    [job] = table("monitoredjobs", "-n", TENANT)
    assert (job["KIND"], job["JOB"], job["PODS"]) == ("Job", "train", "2")
    assert all(map(patched_pages, GUESTS))


def test_another_tenants_busy_pod_is_found_but_not_named():
    rank, pod = workloads.ranks()["node-b"]
    await_calm()
    kubectl("apply", "-f", workloads.NEIGHBOUR)
    kubectl("wait", "--for=condition=Ready", "-f", workloads.NEIGHBOUR, "--timeout=10m")

    def severe():
        return [row for row in active_rows() if row["CAUSE"] != "Unknown"]

    [row] = wait_for(severe, "a finding with a cause")
    print(kubectl("get", "gpuanomalies", "-n", TENANT))
    assert who(row) == ("train", "CPUInterference", "node-b", rank, pod)
    status = finding(row)["status"]
    assert status["culprit"]["pid"] == rank_pid("node-b")
    assert not re.search(r"miner|\(sh\)", json.dumps(status))
    kubectl("delete", "-f", workloads.NEIGHBOUR)
    wait_for(lambda: finding(row)["status"]["phase"] == "Resolved", "it to resolve")


def test_a_stopped_rank_is_found_as_the_docs_show():
    rank, pod = workloads.ranks()["node-a"]

    def send(signal):
        kubectl(
            "exec", "-n", TENANT, pod, "--", "sh", "-c", f"kill -{signal} $(cat /tmp/train.pid)"
        )

    send("STOP")
    [row] = wait_for(lambda: [r for r in active_rows() if r["SYMPTOM"] == "Hang"], "a hang")
    print(kubectl("get", "gpuanomalies", "-n", TENANT))
    assert who(row) == ("train", "RankStalled", "node-a", rank, pod)
    send("CONT")
    wait_for(lambda: finding(row)["status"]["phase"] == "Resolved", "it to resolve")


def test_a_viewer_reads_only_the_findings_of_their_namespace():
    kubectl("create", "rolebinding", "ada", "-n", TENANT, "--clusterrole=view", "--user=ada")
    assert table("gpuanomalies", "-n", TENANT, "--as=ada")
    for refused in (("get", "gpua", "-A"), ("delete", "gpua", "--all", "-n", TENANT)):
        assert "Forbidden" in attempt("kubectl", *refused, "--as=ada").stderr


def test_an_upgrade_that_replaces_every_pod_keeps_secrets_model_and_findings():
    secrets, findings, pods = generated_secrets(), uids("gpua", TENANT), uids("pods", HOME)
    assert secrets and findings
    kubectl("delete", "pod", "gpusleuth-test", "-n", HOME)
    changes = "logFormat=json,webhook.enabled=true,redis.maxmemory=512mb"
    models = (LIVE / "bin/kubectl", "get", "mjob", "-n", TENANT, "--watch")
    with child(*models, "-o", r'jsonpath={.status.model}{"\n"}') as watch:
        assert watch.hear() == "Ready"
        definitions = run("helm", "show", "crds", ROOT / "deploy/helm/gpusleuth")
        kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=definitions)
        run("helm", "upgrade", *RELEASE, *IMAGE, "--set", changes)
        workloads.await_release()
        wait_for(lambda: not pods & uids("pods", HOME), "the old pods to go")
        run("helm", "test", "gpusleuth", "-n", HOME, "--timeout", "15m")
        workloads.await_model()
        watch.terminate()
        assert "Learning" not in watch.stdout.read()
    assert secrets.items() <= generated_secrets().items()
    assert findings <= uids("gpua", TENANT)
    assert all(map(patched_pages, GUESTS))
    assert_no_restarts(HOME)


def pod_that_asks_for_kernels(name):
    container = {"name": "main", "image": "busybox:stable"}
    container["command"] = ["sh", "-c", "head -c 4 ${CUDA_INJECTION64_PATH:-/dev/null}"]
    annotations = {"gpusleuth.io/monitor": "true", "gpusleuth.io/kernels": "true"}
    manifest = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "annotations": annotations},
        "spec": {"restartPolicy": "Never", "containers": [container]},
    }
    kubectl("create", "-f", "-", stdin=json.dumps(manifest))
    kubectl("wait", f"pod/{name}", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=10m")
    return kubectl("logs", name, "-c", "main")


def test_the_webhook_gives_a_pod_the_cupti_library():
    assert pod_that_asks_for_kernels("with-webhook") == "\x7fELF"


def test_uninstalling_leaves_no_probe_and_blocks_no_pod():
    findings = uids("gpua", TENANT)
    run("helm", "uninstall", "gpusleuth", "-n", HOME, "--timeout", "15m")
    kubectl("delete", "pod", "gpusleuth-test", "-n", HOME)
    wait_for(lambda: not uids("pods", HOME), "the release's pods to go")
    assert [patched_pages(node) for node in GUESTS] == [0, 0]
    assert (uids("monitoredjobs", TENANT), findings <= uids("gpua", TENANT)) == (set(), True)
    step = last_step()
    wait_for(lambda: last_step() > step, "the job to go on")
    assert_no_restarts(TENANT)
    assert pod_that_asks_for_kernels("after-uninstall") == ""
    kubectl("delete", "namespace", TENANT, "--timeout=10m")
