"""`kubectl gpusleuth` and plain kubectl on a real API server, for a reader of one namespace."""

import dataclasses
import json
import os
import re
import subprocess
import time

import grpc
import pytest
import yaml
from msgspec.structs import replace

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.publish import anomalies
from gpusleuth_controller.publish.recording_keeper import RecordingKeeper
from gpusleuth_controller.worker.excerpts import Excerpts
from gpusleuth_controller.worker.job_view import JobView
from gpusleuth_core.findings import Symptom
from gpusleuth_core.kube.client import MONITORED_JOBS, PODS
from gpusleuth_core.kube.incident_recordings import INCIDENT_RECORDINGS, IncidentRecording
from gpusleuth_core.kube.job_paces import JOB_PACES, JobPace, RankRow
from gpusleuth_core.kube.monitored_jobs import Coverage, MonitoredJob, Pod, Progress, write_status
from support.command_line import assert_refused
from support.feeding import feed
from support.incidents import neighbour_incident
from support.paths import GPUSLEUTH
from support.pods import owner, pod, pytorch_job
from support.servers import free_port, program
from support.services import full_finding, pushing
from support.simulated_job import JOB, SimulatedJob
from support.terminals import on_a_terminal
from support.waiting import eventually

FULL = replace(Progress.of(4, 4, True), coverage=Coverage.FULL, message="")
RBAC = "/apis/rbac.authorization.k8s.io/v1"


class Tenant:
    """A namespace, and a kubeconfig whose user may only read it."""

    def __init__(self, cluster, namespace, folder):
        self.client, self.namespace, self.name = cluster.client, namespace, namespace.name
        self.controller = cluster.client_of("controller")
        self.job = JOB._replace(namespace=self.name)
        named, base = {"metadata": {"name": "reader"}}, f"namespaces/{self.name}"
        self.client.request("POST", f"/api/v1/{base}/serviceaccounts", named)
        groups = ["", "apps", "batch", "gpusleuth.io"]
        rules = [{"apiGroups": groups, "resources": ["*"], "verbs": ["get", "list", "watch"]}]
        self.client.request("POST", f"{RBAC}/{base}/roles", {**named, "rules": rules})
        subjects = [{"kind": "ServiceAccount", "name": "reader"}]
        binding = {**named, "roleRef": {"kind": "Role", "name": "reader"}, "subjects": subjects}
        self.client.request("POST", f"{RBAC}/{base}/rolebindings", binding)
        issued = self.client.request("POST", f"/api/v1/{base}/serviceaccounts/reader/token", {})
        self.config = json.loads(cluster.kubeconfig.read_text())
        self.config["users"][0]["user"]["token"] = issued["status"]["token"]
        self.config["contexts"][0]["context"]["namespace"] = self.name
        self.kubeconfig = folder / "tenant.kubeconfig"
        self.kubeconfig.write_text(json.dumps(self.config))
        question = {"verb": "list", "resource": "pods", "namespace": self.name}
        spec = {"user": f"system:serviceaccount:{self.name}:reader", "resourceAttributes": question}
        review = ("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        eventually(lambda: self.client.request(*review)["status"]["allowed"], "the role to count")

    def publish(self, finding):
        wanted = replace(finding, job=finding.job._replace(namespace=self.name)).resource()
        anomaly = anomalies.write(self.client, wanted, lambda: None)
        anomalies.announce(self.client, anomaly, finding.status.summary)

    def monitor(self, status=FULL, pods=2):
        made = [
            self.namespace.create_pod(pod(f"pod-{n}", pytorch_job("llama"))) for n in range(pods)
        ]
        listed = tuple(Pod(p["metadata"]["name"], p["metadata"]["uid"], "node-a") for p in made)
        wanted = MonitoredJob("pytorchjob-llama", self.job, listed).resource()
        monitored = MonitoredJob.of(
            self.client.request("POST", MONITORED_JOBS.path(self.name), wanted)
        )
        write_status(self.client, monitored, status)
        return monitored

    def pace(self, monitored, ranks=4, age=0):
        def row(rank):
            slow = 0.1 * (rank == 1)
            times = (0.21, 0.001, 0.03, 0.06 + slow, 0.105 - slow, 0.01)
            return RankRow(rank, f"pod-{rank}", "node-a", *times)

        pace = JobPace(time.time() - age, 2, ranks, list(map(row, range(ranks))))
        path = JOB_PACES.path(self.name, monitored.name)
        self.client.apply(path, pace.resource(monitored), force=True)

    def kubectl(self, *arguments):
        path = f"{GPUSLEUTH.parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "KUBECACHEDIR": str(self.kubeconfig.parent)}
        command = [program("kubectl"), *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def tenant(cluster, namespace, tmp_path, monkeypatch):
    tenant = Tenant(cluster, namespace, tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tenant.kubeconfig))
    return tenant


def checks(result):
    listed = json.loads(result.stdout)["checks"]
    return [(check["check"], check["state"], check["message"]) for check in listed]


class TestKubectlsHabits:
    def test_kubectl_runs_and_completes_the_plugin_after_the_job_has_gone(self, tenant):
        for finding in neighbour_incident():
            tenant.publish(finding)
        text = tenant.kubectl("gpusleuth", "-n", tenant.name, "explain", f"gpua/{finding.name}")
        assert text.startswith("Resolved Slowdown") and "\x1b" not in text
        assert re.search("sched.neighbour_delay +▁+.*█.*▁ ", text)  # The last state's timeline.
        offered = tenant.kubectl("__complete", "gpusleuth", "explain", "-n", tenant.name, "ll")
        assert offered.splitlines() == [finding.name, ":4"]

    def test_a_tenant_reads_no_other_namespace(self, cli, tenant, cluster):
        tenant.publish(full_finding())
        for command in (("explain",), ("export", "llama"), ("top",), ("report",)):
            assert_refused(cli(*command, "-n", "default"), 1, "may not", "default")
            assert_refused(cli(*command, "-A"), 1, "all namespaces", "-n")
        assert cli("report").stdout.startswith(f"1 finding in namespace {tenant.name} cost 13m32s")
        everywhere = cli("report", "-A", "-o", "wide", "--kubeconfig", cluster.kubeconfig).stdout
        assert f"{tenant.name}/PyTorchJob/llama" in everywhere

    def test_of_several_kubeconfigs_the_first_sets_the_context(self, cli, tenant, monkeypatch):
        tenant.publish(full_finding())
        context = {**tenant.config["contexts"][0]["context"], "namespace": "default"}
        other = {"contexts": [{"name": "other", "context": context}], "current-context": "other"}
        (second := tenant.kubeconfig.with_name("second")).write_text(yaml.safe_dump(other))
        monkeypatch.setenv("KUBECONFIG", f"{tenant.kubeconfig}:{second}:{second}.missing")
        [found] = yaml.safe_load(cli("explain", "llama", "-o=yaml").stdout)["findings"]
        assert found["metadata"]["namespace"] == tenant.name
        assert_refused(cli("--context", "other", "explain"), 1, "namespace default")
        assert_refused(cli("explain", "--context", "prod"), 2, "prod", "get-contexts")

    def test_each_failure_is_a_sentence(self, cli, tenant):
        assert_refused(cli("explain", "a,b=c"), 2, "no finding named 'a,b=c'", tenant.name)
        assert_refused(cli("explain", "-n", "../x"), 2, "not a namespace")
        assert_refused(cli("top", "llama"), 2, "doctor llama")
        tenant.config["users"][0]["user"]["token"] = "expired"
        tenant.kubeconfig.write_text(json.dumps(tenant.config))
        assert_refused(cli("explain"), 1, "log in")
        tenant.config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_port()}"
        tenant.kubeconfig.write_text(json.dumps(tenant.config))
        assert_refused(cli("doctor"), 1, "Cannot reach")
        tenant.kubeconfig.write_text("users: [secret")
        assert_refused(refusal := cli("doctor"), 1, "not a kubeconfig")
        assert "secret" not in refusal.stderr


def test_a_job_that_waits_for_data_is_listed_and_ranked_by_its_waste(cli, tenant):
    job, diagnoser = SimulatedJob(job=tenant.job), Diagnoser(tenant.job)
    for rank in job.ranks:
        rank.data = 0.3
    (finding,) = job.feed(diagnoser, 40)
    (view := JobView()).update(diagnoser)
    tenant.publish(finding)
    tenant.monitor(FULL.with_summary(view.summary))
    assert re.search(r"USEFUL\n.* 2[45]%", tenant.kubectl("get", "monitoredjobs"))
    assert re.search(r"Normal +DataLoaderStall", tenant.kubectl("get", "events"))
    assert re.search(r"/llama +1m\d+s +2[45]% +74% is lost because", cli("report").stdout)
    (running,) = json.loads(cli("report", "-o", "json").stdout)["runningJobs"]
    assert running["gpuSecondsWasted"] == pytest.approx(0.75 * 4 * 37, rel=0.1)
    assert "no before and after" in cli("explain").stdout


def test_plain_kubectl_describes_the_finding_and_its_culprits_pod(tenant):
    tenant.monitor()
    for finding in neighbour_incident():
        tenant.publish(finding)
    described = tenant.kubectl("describe", "gpua", finding.name)
    assert finding.timeline[:50] in described and finding.timeline[:200] not in described
    assert len(described.splitlines()) < 80
    innocent, culprit = tenant.kubectl("describe", "pod", "pod-0", "pod-1").split("\n\n\n")
    assert re.search(r"Events: +<none>", innocent)
    assert re.search(rf"Warning +CPUInterference .* explain {finding.name}", culprit)
    assert re.search(r"Normal +Resolved", culprit)
    fields = "status.culprit.pod=pod-1,status.symptom=Slowdown,status.severity=Warning"
    table = tenant.kubectl("get", "gpua", "-o", "wide", "--field-selector", fields)
    assert "GPU-SECONDS" in table and finding.name in table


class TestTop:
    def test_a_pipe_gets_one_plain_table(self, cli, tenant):
        tenant.pace(tenant.monitor())
        tenant.publish(neighbour_incident()[0])
        result = cli("top", "pod-0", "-o", "wide")
        header, *rows = (line.split() for line in result.stdout.splitlines())
        assert " ".join(header) == "RANK NODE POD STEP DATA FORWARD BACKWARD OPTIMIZER OTHER WAIT"
        assert " ".join(rows[1]) == "1 node-a pod-1 210ms 1ms 30ms 160ms 10ms 4ms 5ms"
        assert len(rows) == 4 and "losing its CPU" in result.stderr and " old" not in result.stderr

    def test_old_or_missing_figures_do_not_pass_for_health(self, cli, tenant):
        monitored = tenant.monitor(Progress(coverage=Coverage.NO_AGENT, message="None reports."))
        result = cli("top")
        assert result.stdout == "" and "NoAgent: None reports.\nNo rank has" in result.stderr
        tenant.pace(monitored, age=3600)
        assert re.search(r"figures are 1h\w* old", cli("top").stderr)
        assert json.loads(cli("top", "-o", "json").stdout)["stale"] is True

    def test_a_hung_jobs_last_steps_do_not_pass_for_its_pace(self, cli, tenant):
        tenant.pace(tenant.monitor(), age=-600)  # Never stale, however slow the machine.
        assert "hang" not in cli("top").stderr
        tenant.publish(full_finding(symptom=Symptom.HANG))
        assert "last steps before the hang" in cli("top").stderr

    def test_a_terminal_follows_the_job_with_the_slowest_rank_first(self, tenant):
        monitored = tenant.monitor()
        tenant.pace(monitored, ranks=100)

        def grown(shown):
            if "more do not fit" in shown:
                tenant.pace(monitored, ranks=1024)
            return re.search(r"100\d more do not fit", shown)

        shown = re.sub(r"\x1b\[[\d;?]*\w", "", on_a_terminal("top", until=grown))
        assert re.search(r"WAIT *\n1 +node-a .* f+b+o+.*\n0 .*\.{4,} *\n", shown), shown


class TestExport:
    def keep(self, tenant, keeper, name="llama"):
        job = SimulatedJob(ranks=2, job=tenant.job._replace(name=name))
        diagnoser, excerpts = Diagnoser(job.job), Excerpts(keeper.keep)
        for job.ranks[1].neighbour, seconds in ((0, 12), (0.5, 4)):
            for batch, at in job.arrivals(seconds):
                excerpts.follow(feed(diagnoser, batch, at), diagnoser.shown)
        assert not keeper.write_next()  # It waits for its finding.
        tenant.publish(finding := diagnoser.findings[0])
        assert keeper.write_next()
        return finding

    def test_what_a_tenant_takes_home_replays(self, cli, tenant, tmp_path, monkeypatch):
        finding = self.keep(tenant, RecordingKeeper(tenant.controller))
        monkeypatch.chdir(tmp_path)
        assert "2 of the job's 2 ranks" in cli("export", "llama").stderr
        [replayed] = json.loads(cli("replay", f"{finding.name}.rec", "-o", "json").stdout)[
            "findings"
        ]
        for field in ("cause", "culprit"):
            assert replayed["status"][field] == finding.resource()["status"][field]
        assert_refused(cli("export", "llama", "--record", tenant.kubeconfig), 2, "not a recording")

    @pytest.mark.parametrize("was_recorded", [False, True])
    def test_a_finding_that_was_taken_over_has_its_first_recording(self, tenant, was_recorded):
        job, keeper = SimulatedJob(ranks=2, job=tenant.job), RecordingKeeper(tenant.controller)
        diagnoser, cut = Diagnoser(job.job), []
        excerpts = Excerpts(cut.append)
        for job.ranks[1].neighbour, seconds in ((0, 12), (0.5, 4)):
            for batch, at in job.arrivals(seconds):
                excerpts.follow(feed(diagnoser, batch, at), diagnoser.shown)
        [excerpt], first = cut, replace(diagnoser.findings[0], name="llama-first")
        tenant.publish(first)
        if was_recorded:
            keeper.keep(dataclasses.replace(excerpt, finding=first, job_ranks=7))
            assert keeper.write_next()
        anomalies.write(tenant.controller, excerpt.finding.resource(), lambda: None, tracked=set)
        keeper.keep(excerpt)
        assert keeper.write_next()
        [kept] = tenant.client.items(INCIDENT_RECORDINGS.path(tenant.name))
        assert kept["metadata"]["name"] == first.name
        assert IncidentRecording.of(kept).job_ranks == (7 if was_recorded else 2)

    def test_recordings_are_capped_and_go_with_their_findings(self, cli, tenant, tmp_path):
        keeper = RecordingKeeper(tenant.controller, limit=1)
        self.keep(tenant, keeper, "bert")
        self.keep(tenant, keeper, "llama")
        [kept] = tenant.client.items(INCIDENT_RECORDINGS.path())
        uids = {
            each["metadata"]["name"]: each["metadata"]["uid"]
            for each in tenant.namespace.anomalies()
        }
        assert kept["metadata"]["ownerReferences"][0]["uid"] == uids[kept["metadata"]["name"]]
        assert_refused(cli("export", "bert", "--record", tmp_path / "x"), 1, "No recording")


class TestDoctor:
    def test_a_tenant_sees_coverage_and_is_told_what_is_hidden(self, cli, tenant):
        tenant.monitor()
        assert [(check, state) for check, state, _ in checks(cli("doctor", "-o", "json"))] == [
            ("cluster", "ok"),
            ("definitions", "ok"),
            ("access", "ok"),
            ("components", "unknown"),
            ("job/llama", "ok"),
        ]
        assert cli("doctor").stdout.endswith("No problem found; 1 check could not be made.\n")
        assert checks(cli("doctor", "-A", "-o", "json"))[2][:2] == ("access", "failed")

    def test_why_a_job_is_not_monitored(self, cli, tenant):
        tenant.monitor(Progress(coverage=Coverage.NO_AGENT, message="No agent on node-a."))
        template = {"spec": {**pod("")["spec"], "restartPolicy": "Never"}}
        metadata = {"name": "outer", "annotations": {"gpusleuth.io/monitor": "true"}}
        job = {"metadata": metadata, "spec": {"template": template}}
        tenant.client.request("POST", f"/apis/batch/v1/namespaces/{tenant.name}/jobs", job)
        for manifest in (
            pod("plain-0", pytorch_job("plain"), monitor=None),
            pod("label", monitor=None, labels={"gpusleuth.io/monitor": "true"}),
            pod("value", monitor="maybe"),
            pod("typo", monitor=None, annotations={"gpusleuth.io/monitoring": "true"}),
            pod("outer-0", owner("batch/v1", "Job", "outer"), monitor=None),
            pod("declined", monitor="false"),
            pod("waiting"),
        ):
            tenant.namespace.create_pod(manifest)
        for name, reason in {
            "llama": "NoAgent: No agent on node-a",
            "pod/pod-1": "NoAgent: No agent on node-a",
            "plain": "1 pod (plain-0): not opted in",
            "label": "must be an annotation",
            "value": "'maybe'",
            "typo": "must be spelt gpusleuth.io/monitor",
            "outer": "on the Job itself, but it must be on its pod template",
            "declined": "opted out",
            "waiting": "is the operator running?",
            "nothing": "check the name",
        }.items():
            [(_, state, message)] = checks(cli("doctor", name, "-o", "json"))[4:]
            assert state != "ok" and reason in message
        unasked = [check for check, *_ in checks(cli("doctor", "-o", "json"))[4:]]
        assert unasked == ["job/llama", "job/label", "job/value", "job/waiting"]

    def test_an_administrator_sees_which_component_is_unwell(self, cli, cluster, namespace):
        def examined():
            options = ("-o", "json", "-n", namespace.name, "--kubeconfig", cluster.kubeconfig)
            result = cli("doctor", *options, program="gpusleuth")
            return {check: f"{state} {message}" for check, state, message in checks(result)}

        def install(component, plural, **status):
            labels = {
                "app.kubernetes.io/name": "gpusleuth",
                "app.kubernetes.io/component": component,
            }
            template = {"metadata": {"labels": labels}, "spec": pod("")["spec"]}
            spec = {"selector": {"matchLabels": labels}, "template": template}
            path, request = (
                f"/apis/apps/v1/namespaces/{namespace.name}/{plural}",
                cluster.client.request,
            )
            request("POST", path, {"metadata": {"name": component, "labels": labels}, "spec": spec})
            request("PATCH", f"{path}/{component}/status", {"status": status})
            namespace.create_pod(pod(f"{component}-0", monitor=None, labels=labels))

        assert examined()["components"].startswith("warning No workload")
        install("agent", "daemonsets", desiredNumberScheduled=1, numberReady=1)
        install("controller", "deployments", replicas=1)
        waiting = {"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
        path = f"{PODS.path(namespace.name, 'controller-0')}/status"
        cluster.client.request("PATCH", path, {"status": {"containerStatuses": [waiting]}})
        for name in ("node-a", "node-b"):
            node = {"metadata": {"name": name}, "status": {"capacity": {"nvidia.com/gpu": "8"}}}
            cluster.client.request("POST", "/api/v1/nodes", node)
        found = examined()
        assert found["agent"].startswith("ok 1 of 1 ready")
        assert re.match(
            "failed 0 of 1 .* controller-0 on node-a is in CrashLoop", found["controller"]
        )
        assert found["operator"].startswith("failed It is not installed")
        assert found["nodes"].startswith("warning GPU nodes with no agent: node-b;")


@pytest.mark.long
def test_a_tenant_goes_from_a_real_controllers_finding_to_a_replay(
    cli, cluster, redis_server, tenant, tmp_path
):
    tenant.monitor(Progress())
    job, address = SimulatedJob(ranks=2, job=tenant.job), f"127.0.0.1:{free_port()}"

    def play(seconds):
        def batches():
            for batch, at in job.arrivals(seconds):
                time.sleep(max(at + lag - time.time(), 0))
                batch.node = "node-a"
                yield batch

        assert [ack.refusal for ack in pushing(channel)(batches()) if ack.refusal] == []

    controller = cluster.service("controller", "--listen", address, "--redis", redis_server.url)
    with controller, grpc.insecure_channel(address) as channel:
        lag = time.time() - job.now
        play(15)
        job.ranks[1].neighbour = 0.5
        play(12)
        [peer, culprit] = json.loads(cli("top", "-o", "json").stdout)["ranks"]
        assert peer["wait"] > 0.05 > culprit["wait"]
        assert checks(cli("doctor", "llama", "-o", "json"))[-1][:2] == ("job/llama", "ok")
        assert json.loads(cli("report", "-o", "json").stdout)["runningJobs"][0]["useful"] > 0.6
        job.ranks[1].heal()
        play(8)
        eventually(lambda: cli("explain").stdout.startswith("Resolved"), "the finding to resolve")
        export = ("export", "llama", "--record", tmp_path / "home.rec")
        eventually(lambda: re.search(r"Saved [23]\d s", cli(*export).stderr), "the whole recording")
    tenant.client.request("DELETE", MONITORED_JOBS.path(tenant.name, "pytorchjob-llama"))
    redis_server.kill()
    cli("explain", "llama", "--html", tmp_path / "page.html")
    assert "its peers, during" in (tmp_path / "page.html").read_text()
    assert "rank 1 on node-a is losing its CPU" in cli("replay", tmp_path / "home.rec").stdout
