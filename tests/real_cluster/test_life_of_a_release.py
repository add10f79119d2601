"""On real kubelets: the last release, its upgrade and uninstall, and then a new install.

Each test goes on from the last.
"""

import json
import os
import re
import shutil
import signal
import tarfile
import time
from contextlib import contextmanager
from pathlib import PurePath

import pytest

from real_cluster import cluster, workloads
from real_cluster.cluster import attempt, items, kubectl, on_node, run, say, table, wait_for
from real_cluster.control_plane import LIVE
from real_cluster.guests import GUESTS
from real_cluster.layers import layers_of
from real_cluster.workloads import HOME, TENANT
from support import patches
from support.children import child

# The limit leaves out the fixture, which on an empty cache builds every image.
pytestmark = [pytest.mark.long, pytest.mark.real_cluster, pytest.mark.timeout(3600, func_only=True)]


@pytest.fixture(scope="module", autouse=True)
def release():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the guests are stopped.
    cluster.build()
    try:
        cluster.start()
        workloads.install_last_release()
        workloads.start_job()
        workloads.await_release()
        yield
    finally:
        cluster.stop()
        print(f"The logs are in {LIVE}.")


@pytest.fixture(autouse=True)
def logs(request):
    yield
    ours = ("-n", HOME, "-l", "app.kubernetes.io/name=gpusleuth")
    state = attempt("kubectl", "get", "pods,mjob,gpua,events", "-A", "-o", "wide").stdout
    options = ("--prefix", "--tail=-1", "--ignore-errors", "--request-timeout=60s")
    printed = attempt("kubectl", "logs", *ours, *options).stdout
    (LIVE / f"{request.node.name}.log").write_text(state + printed)
    assert "Traceback" not in printed


def processes(node):
    """Each one's pid, user and command, found without gpusleuth's help."""
    return re.findall(r"^ *(\d+) (\S+) +(.*)", on_node(node, "busybox ps"), re.MULTILINE)


def rank_pid(node):
    [pid] = [pid for pid, _, command in processes(node) if "-u /example/train.py" in command]
    return int(pid)


def patched_pages(node):
    shutil.copy(patches.__file__, GUESTS[node].folder)
    call = "print(patched_pages(int(open('/tmp/train.pid').read())))"
    python = f"nsenter --target {rank_pid(node)} --mount --pid python3 -"
    return int(on_node(node, f'{{ cat /cluster/patches.py; echo "{call}"; }} | {python}'))


def await_probes():
    wait_for(lambda: all(map(patched_pages, GUESTS)), "probes in both ranks' code")


def last_step():
    _, pod = workloads.ranks()["node-a"]
    return int(re.findall(r"step (\d+)", kubectl("logs", "-n", TENANT, pod))[-1])


def active_rows():
    """Of incidents. What emulation makes the job lose all along stays open until it ends."""
    rows = table("gpuanomalies", "-n", TENANT, "-o", "wide")
    return [row for row in rows if row["PHASE"] == "Active" and row["SYMPTOM"] != "Inefficiency"]


def await_row(symptoms, expected):
    """Once it is there, it must be the only explanation on offer."""

    def explanations():
        rows = [r for r in active_rows() if r["SYMPTOM"] in symptoms and r["CAUSE"] != "Unknown"]
        return rows if expected in map(who, rows) else None

    try:
        rows = wait_for(explanations, f"the row {expected}", minutes=3)
    finally:
        print(kubectl("get", "gpuanomalies", "-n", TENANT))
    assert [who(row) for row in rows] == [expected]
    return rows[0]


def who(row):
    return tuple(row[column] for column in ("JOB", "CAUSE", "NODE", "RANK", "POD"))


def status_of(row):
    name = f"gpuanomaly/{row['NAME']}"
    return json.loads(kubectl("get", name, "-n", TENANT, "-o", "json"))["status"]


def uids(kind, namespace):
    return {item["metadata"]["uid"] for item in items(kind, "-n", namespace)}


def generated_secrets():
    found = items("secrets", "-n", HOME, "-l", "app.kubernetes.io/managed-by=gpusleuth-operator")
    return {secret["metadata"]["name"]: secret["data"] for secret in found}


def assert_no_restarts(namespace):
    assert {row["RESTARTS"] for row in table("pods", "-n", namespace)} == {"0"}


def signal_rank(name):
    _, pod = workloads.ranks()["node-b"]
    kubectl("exec", "-n", TENANT, pod, "--", "sh", "-c", f"kill -{name} $(cat /tmp/train.pid)")


@contextmanager
def never_learning_again():
    again = ("sh", "-c", 'while :; do "$@"; sleep 0.2; done', "-")  # A new CRD ends every watch.
    models = (LIVE / "bin/kubectl", "get", "mjob", "-n", TENANT, "--watch")
    with child(*again, *models, "-o", r'jsonpath={.status.model}{"\n"}') as watch:
        assert watch.hear() == "Ready"
        yield
        workloads.await_model()
        os.killpg(watch.pid, signal.SIGKILL)
        assert "Learning" not in watch.stdout.read()


def test_an_upgrade_from_the_last_release_keeps_an_open_finding_and_the_model():
    def hangs():
        return [who(row) for row in active_rows() if row["SYMPTOM"] != "Slowdown"]

    workloads.await_model()
    stalled = ("train", "RankStalled", "node-b", *workloads.ranks()["node-b"])
    with never_learning_again():
        signal_rank("STOP")
        try:
            row = await_row(["Hang"], stalled)
            secrets, findings, pods = generated_secrets(), uids("gpua", TENANT), uids("pods", HOME)
            volume, started = uids("pvc", HOME), status_of(row)["startedAt"]
            workloads.upgrade()
            wait_for(lambda: not pods & uids("pods", HOME), "the old pods to go")
            await_probes()
            lost = status_of(row)["impact"]
            wait_for(lambda: status_of(row)["impact"] != lost, "the new pods to count", minutes=3)
            assert (status_of(row)["phase"], hangs()) == ("Active", [stalled])
            assert (uids("gpua", TENANT), uids("pvc", HOME)) == (findings, volume)
        finally:
            signal_rank("CONT")
        wait_for(lambda: status_of(row)["phase"] == "Resolved", "it to resolve", minutes=3)
    assert (status_of(row)["outcome"], status_of(row)["startedAt"]) == ("Recovered", started)
    assert volume and generated_secrets() == secrets
    assert_no_restarts(HOME)


def test_only_the_agent_runs_as_root():
    users = {
        (found[1] or "redis", user)
        for node in GUESTS
        for _, user, command in processes(node)
        if (found := re.search(r"(?:bin/gpusleuth |_cli\.)([a-z]+)|valkey-server", command))
    }
    others = {(name, "65532") for name in ("controller", "operator", "redis")}
    assert users == {("agent", "root"), *others}


def test_the_image_has_libbpf_and_both_architectures_but_no_compiler_or_pytorch():
    names = set()
    for layer in layers_of("gpusleuth"):
        with tarfile.open(layer.archive) as archive:
            names.update(archive.getnames())
    places = ("bin", "site-packages", "dist-packages")
    installed = {path.name for path in map(PurePath, names) if path.parent.name in places}
    assert {"gpusleuth", "py-spy", "gpusleuth_agent"} <= installed
    assert not {"cc", "gcc", "clang", "ziglang", "grpc_tools", "pip", "torch"} & installed
    needed = {"libbpf.so.1", "scheduler.x86_64.bpf.o", "scheduler.aarch64.bpf.o"}
    assert needed <= {PurePath(name).name for name in names}


def test_the_annotated_job_is_probed_on_both_nodes_and_learned():
    workloads.await_model()
    [job] = table("monitoredjobs", "-n", TENANT)
    assert (job["KIND"], job["JOB"], job["PODS"], job["COVERAGE"]) == ("Job", "train", "2", "Full")
    await_probes()


def test_another_tenants_busy_pod_is_found_but_not_named():
    rank, pod = workloads.ranks()["node-b"]
    # Emulation on a shared machine slows the job of its own accord now and then.
    wait_for(lambda: not active_rows(), "no finding to be active", minutes=3)
    kubectl("apply", "-f", workloads.NEIGHBOUR)
    try:
        kubectl("wait", "--for=condition=Ready", "-f", workloads.NEIGHBOUR, "--timeout=10m")
        row = await_row(["Slowdown"], ("train", "CPUInterference", "node-b", rank, pod))
        status = status_of(row)
    finally:
        kubectl("delete", "-f", workloads.NEIGHBOUR, "--wait=false")
    assert status["culprit"]["pid"] == rank_pid("node-b")
    assert not re.search(r"miner|\(sh\)", json.dumps(status))
    wait_for(lambda: status_of(row)["phase"] == "Resolved", "it to resolve", minutes=3)


def test_a_stopped_rank_is_found_as_the_docs_show():
    rank, pod = workloads.ranks()["node-b"]
    signal_rank("STOP")
    try:
        row = await_row(["Hang"], ("train", "RankStalled", "node-b", rank, pod))
    finally:
        signal_rank("CONT")
    wait_for(lambda: status_of(row)["phase"] == "Resolved", "it to resolve", minutes=3)


def test_a_viewer_reads_only_the_findings_of_their_namespace():
    kubectl("create", "rolebinding", "ada", "-n", TENANT, "--clusterrole=view", "--user=ada")
    read = ("get", "gpuanomalies", "-n", TENANT, "--as=ada")
    wait_for(lambda: "train" in attempt("kubectl", *read).stdout, "the binding", minutes=1)
    everyones = ("get", "gpua", "-A"), ("get", "monitorednodes")
    for refused in (*everyones, ("delete", "gpua", "--all", "-n", TENANT)):
        assert "Forbidden" in attempt("kubectl", *refused, "--as=ada").stderr


def test_an_upgrade_that_replaces_every_pod_keeps_secrets_model_and_findings():
    def paces():
        return [item["metadata"]["resourceVersion"] for item in items("jobpaces", "-n", TENANT)]

    secrets, findings, pods = generated_secrets(), uids("gpua", TENANT), uids("pods", HOME)
    assert secrets and findings
    changes = "logFormat=text,webhook.enabled=true,redis.maxmemory=512mb,agent.maxUnavailable=2"
    with never_learning_again():
        workloads.upgrade("--set", changes)
        wait_for(lambda: not pods & uids("pods", HOME), "the old pods to go")
        await_probes()
        before = paces()
        wait_for(lambda: paces() != before, "the new pods to report steps")
    after = generated_secrets()
    assert {name: after.get(name) for name in secrets} == secrets
    assert findings <= uids("gpua", TENANT)
    assert_no_restarts(HOME)


def create_pod_that_asks_for_kernels():
    script = "head -c 4 ${CUDA_INJECTION64_PATH:-/dev/null}"
    container = {"name": "main", "image": "busybox:stable", "command": ["sh", "-c", script]}
    annotations = {"gpusleuth.io/monitor": "true", "gpusleuth.io/kernels": "true"}
    metadata = {"generateName": "kernels-", "annotations": annotations}
    spec = {"restartPolicy": "Never", "containers": [container]}
    pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    return json.loads(kubectl("create", "-o", "json", "-f", "-", stdin=pod))


def output_of(pod):
    name = pod["metadata"]["name"]
    kubectl("wait", f"pod/{name}", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=10m")
    return kubectl("logs", name, "-c", "main").strip()


def test_the_webhook_gives_a_pod_the_cupti_library():
    def changed_pod():
        pod = create_pod_that_asks_for_kernels()
        if "initContainers" in pod["spec"]:
            return pod
        # The webhook fails open, and an emulated operator may take longer than its three seconds.
        kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
        return None

    assert output_of(wait_for(changed_pod, "the webhook", minutes=3)) == "\x7fELF"


def test_uninstalling_leaves_no_probe_and_blocks_no_pod():
    findings = uids("gpua", TENANT)
    say("helm uninstall")
    run("helm", "uninstall", "gpusleuth", "-n", HOME, "--timeout", "15m")
    latecomer = create_pod_that_asks_for_kernels()
    step = last_step()
    wait_for(lambda: not uids("pods", HOME), "the release's pods to go")
    assert [patched_pages(node) for node in GUESTS] == [0, 0]
    assert (uids("monitoredjobs", TENANT), findings <= uids("gpua", TENANT)) == (set(), True)
    assert items("monitorednodes") == []
    wait_for(lambda: last_step() > step, "the job to go on")
    assert_no_restarts(TENANT)
    assert output_of(latecomer) == ""
    kubectl("delete", "namespace", TENANT, "--timeout=10m")


def test_with_only_the_images_name_set_and_no_storage_class_it_passes_helm_test():
    kubectl("delete", "pvc,storageclass", "--all", "-n", HOME)
    kubectl("cordon", "node-b")  # So that all but its agent outlive it.
    workloads.install()
    workloads.await_release()
    workloads.start_job(by_namespace=True)
    try:
        report = run("helm", "test", "gpusleuth", "-n", HOME, "--logs", "--timeout", "15m")
    finally:
        attempt("kubectl", "delete", "pod", "gpusleuth-test", "-n", HOME, "--wait=false")
    assert "work together" in report
    assert items("pvc", "-n", HOME) == []
    assert_no_restarts(HOME)


def test_a_namespaces_label_opts_a_job_in_and_doctor_finds_no_problem():
    workloads.await_model()
    wait_for(lambda: table("mjob", "-n", TENANT)[0]["COVERAGE"] == "Full", "coverage", minutes=1)
    report = json.loads(run("gpusleuth", "doctor", "-n", TENANT, "-o", "json"))
    assert report["problems"] == 0, report


def test_agents_keep_off_the_control_plane_and_outrank_jobs_without_evicting_them():
    def wanted():
        return items("daemonsets", "-n", HOME)[0]["status"]["desiredNumberScheduled"]

    def agents():
        return items("pods", "-n", HOME, "-l", "app.kubernetes.io/component=agent")

    ranks = {(pod["spec"]["priority"], pod["spec"]["preemptionPolicy"]) for pod in agents()}
    assert ranks == {(1_000_000_000, "Never")}
    try:
        # In this order, so that the second one's agent shows that both have been considered.
        for role in ("control-plane", "worker"):
            labels = {"kubernetes.io/os": "linux", f"node-role.kubernetes.io/{role}": ""}
            metadata = {"name": role, "labels": labels}
            node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata}
            kubectl("create", "-f", "-", stdin=json.dumps(node))
        wait_for(lambda: '["worker"]' in json.dumps(agents()), "the worker's agent", minutes=1)
        wait_for(lambda: wanted() > len(GUESTS), "the DaemonSet's status", minutes=1)
        assert wanted() == len(GUESTS) + 1 and '["control-plane"]' not in json.dumps(agents())
    finally:
        attempt("kubectl", "delete", "node", "control-plane", "worker")


def test_a_node_that_is_powered_off_in_mid_job_is_lost():
    expected, since = ("train", "NodeLost", "node-b", *workloads.ranks()["node-b"]), time.time()
    on_node("node-b", "(sleep 1; busybox poweroff -f -n) </dev/null >/dev/null 2>&1 &")
    row = await_row(["Hang", "Crash"], expected)
    say(f"After {time.time() - since:.0f} s: {status_of(row)['summary']}")
