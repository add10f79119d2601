"""Agents prove their node to the real ingest, with tokens of a real API server."""

import asyncio
import itertools
import json
import queue
import time
from types import SimpleNamespace

import grpc
import pytest

from gpusleuth_agent.cluster import uplink as uplink_module
from gpusleuth_agent.cluster.credentials import Credentials
from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_controller.ingest.identity import REVIEW_SECONDS, Denied, Reviewer, user_name
from gpusleuth_controller.ingest.past_placements import BELIEVED_SECONDS, PastPlacements
from gpusleuth_controller.ingest.placements import GRACE_SECONDS, Placements
from gpusleuth_controller.ingest.server import Guard
from gpusleuth_controller.store.connections import connect_async
from gpusleuth_controller.store.keys import JobKeys
from gpusleuth_core.batches import Ack, JobId, Rank
from gpusleuth_core.errors import BadInput
from gpusleuth_core.kube.client import MONITORED_JOBS, ApiError
from gpusleuth_core.kube.monitored_jobs import MonitoredJob, Pod
from support.identities import Account, Authority
from support.servers import RedisServer, free_port
from support.services import empty_batch, pushing, running_ingest
from support.simulated_job import JOB
from support.vitals import get, metrics
from support.waiting import eventually

PODS = (Pod("worker-0", "uid-0", "node-a"), Pod("worker-1", "uid-1", "node-b"))
UNAUTHENTICATED, DENIED = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED


@pytest.fixture(scope="module")
def account(cluster):
    return Account(cluster)


@pytest.fixture(scope="module")
def job(cluster):
    job = JOB._replace(namespace=cluster.new_namespace().name)
    resource = MonitoredJob("llama", job, PODS).resource()
    cluster.client.request("POST", MONITORED_JOBS.path(job.namespace), resource)
    return job


@pytest.fixture(scope="module")
def controller(cluster, account, job, tmp_path_factory):
    """Started as the chart starts it: before Redis is up and before its certificate is issued."""
    folder, authority = tmp_path_factory.mktemp("controller"), Authority()
    address, http, redis_server = f"127.0.0.1:{free_port()}", free_port(), RedisServer(folder)
    variables = {
        "LISTEN": address,
        "HTTP": f"127.0.0.1:{http}",
        "LOG_FORMAT": "json",
        "TLS_DIR": folder,
        "AGENT_ACCOUNT": account.flag,
        "REDIS": redis_server.url,
        "WAIT_FOR_REDIS": "true",
        "NAMESPACE": "default",
    }
    env = {f"GPUSLEUTH_{name}": str(value) for name, value in variables.items()}
    service = cluster.service("controller", env=env, ready="Connecting to Redis failed")
    with service, redis_server:
        eventually(lambda: "Loading tls.crt" in service.output(), "the wait for a certificate")
        assert (get(http, "/healthz")[0], get(http, "/readyz")[0]) == (200, 503)
        authority.issue(folder)
        eventually(lambda: get(http, "/readyz")[0] == 200, "the controller to be ready")
        (folder / "ca.crt").write_bytes(authority.pem)
        yield SimpleNamespace(
            address=address, http=http, folder=folder, ca=folder / "ca.crt", redis=redis_server
        )
        assert service.terminate() == 0
    lines = [json.loads(line) for line in service.output().splitlines()]
    assert {line["service"] for line in lines} == {"controller"}
    assert "eyJ" not in service.output(), "a token was logged"


class Anyone:
    async def node_of(self, token):
        return token


def batch(job, sequence=1, node="node-a", pods=("worker-0",)):
    return empty_batch(
        sequence, job, node=node, ranks=[Rank(pid=pid, pod=pod) for pid, pod in enumerate(pods)]
    )


def push(controller, token, *batches):
    headers = [("authorization", f"Bearer {token}")] if token else []
    with Credentials(controller.ca).channel(controller.address) as channel:
        return list(pushing(channel)(iter(batches), metadata=headers))


def stored(controller):
    return metrics(controller.http)["gpusleuth_ingest_batches_total"]


def test_an_agent_may_report_idle_faults_only_of_its_node_and_to_one_namespace(controller, account):
    own = JobId.of_node("default", "node-a")
    for job, pods, is_refused in [
        (own, (), False),
        (own, ("worker-0",), True),
        (JobId.of_node("default", "node-b"), (), True),
        (JobId.of_node("kube-system", "node-a"), (), True),
    ]:
        [ack] = push(controller, account.token("node-a"), batch(job, pods=pods))
        assert bool(ack.refusal) == is_refused


def test_an_agent_may_report_only_for_the_pods_on_its_node(controller, account, job):
    before = stored(controller)
    acks = push(
        controller,
        account.token("node-a"),
        batch(job, 1),
        batch(job, 2, pods=()),
        batch(job, 3, pods=("worker-0", "worker-1")),
        batch(job, 4, pods=("",)),
        batch(job._replace(namespace="default"), 5),
        batch(job._replace(uid="another"), 6, pods=()),
    )
    assert acks[:2] == [Ack(sequence=1), Ack(sequence=2)]
    assert ["has these pods on node-a" in ack.refusal for ack in acks[2:]] == [True] * 4
    assert stored(controller) == before + 2


def test_an_open_stream_loses_a_pod_after_its_grace_and_everything_with_its_token(
    redis_server, monkeypatch
):
    for name in ("server._MIRROR_LAG_SECONDS", "past_placements.GRACE_SECONDS"):
        monkeypatch.setattr(f"gpusleuth_controller.ingest.{name}", 0)
    monkeypatch.setattr("gpusleuth_controller.ingest.placements.GRACE_SECONDS", 1)
    other, nodes, batches = JOB._replace(uid="other"), ["node-a"], queue.SimpleQueue()
    views = [{job: MonitoredJob("llama", job, PODS) for job in (JOB, other)}]

    class Revocable:
        async def node_of(self, token):
            if not nodes:
                raise Denied(UNAUTHENTICATED, "the token is not valid")
            return nodes[0]

    def is_refused(job, **fields):
        (sent := batch(job, **fields)).is_last = True
        batches.put(sent)
        return bool(next(acks).refusal)

    guard = Guard(Revocable(), Placements(lambda: views[-1]))
    with (
        running_ingest(redis_server, free_port(), guard=guard) as address,
        Credentials().channel(address) as channel,
    ):
        acks = pushing(channel)(iter(batches.get, None), timeout=60)
        assert [is_refused(JOB), is_refused(JOB, pods=("worker-1",))] == [False, True]
        views.append({other: views[0][other]})
        eventually(lambda: is_refused(JOB), "the grace to end")
        assert not is_refused(other)
        nodes.clear()
        with pytest.raises(grpc.RpcError) as failure:
            is_refused(other)
        batches.put(None)
    assert failure.value.code() is UNAUTHENTICATED


def test_a_new_controller_takes_the_last_batches_of_pods_that_it_never_saw(
    redis_server, monkeypatch
):
    monkeypatch.setattr("gpusleuth_controller.ingest.server._MIRROR_LAG_SECONDS", 0)

    def refused(placed, *batches):
        guard = Guard(Anyone(), Placements(lambda: placed))
        with running_ingest(redis_server, free_port(), guard=guard) as address:
            plain = SimpleNamespace(ca=None, address=address)
            return [bool(push(plain, each.node, each)[0].refusal) for each in batches]

    assert refused({JOB: MonitoredJob("llama", JOB, PODS)}, batch(JOB)) == [False]
    late = batch(JOB, 2), batch(JOB, 3, pods=("worker-1",)), batch(JOB, 4, "node-c")
    assert refused({}, *late) == [False, True, True]


@pytest.mark.parametrize("is_behind", [True, False])
def test_a_new_pod_is_waited_for_longer_while_the_view_of_the_jobs_is_out_of_date(
    redis_server, monkeypatch, is_behind
):
    monkeypatch.setattr("gpusleuth_controller.ingest.server._MIRROR_LAG_SECONDS", 0)
    job, looks = JOB._replace(uid=f"behind-{is_behind}"), itertools.count()
    views = [{}, {job: MonitoredJob("llama", job, PODS)}]
    view = [views[0]]

    def catches_up_at_the_third_look():
        view[0] = views[next(looks) >= 2]
        return is_behind

    guard = Guard(Anyone(), Placements(lambda: view[0]), catches_up_at_the_third_look)
    with running_ingest(redis_server, free_port(), guard=guard) as address:
        [ack] = push(SimpleNamespace(ca=None, address=address), "node-a", batch(job))
    assert bool(ack.refusal) != is_behind


def test_a_controller_stops_believing_its_predecessor_once_no_agent_can_hold_such_batches(
    redis_server,
):
    now = [0.0]

    async def story():
        async with connect_async(redis_server.url) as client:
            past = PastPlacements(client, clock=lambda: now[0])
            await past.note(JOB, "node-a", {"worker-0"})
            assert await past.allows(JOB, "node-a", {"worker-0"})
            await past.note(JOB, "node-b", {"worker-1"})
            at, pods = json.loads(await client.hget(key := JobKeys.of(JOB).pods, "node-b"))
            await client.hset(key, "node-b", json.dumps([at - BELIEVED_SECONDS, pods]))
            assert not await past.allows(JOB, "node-b", {"worker-1"})
            now[0] += GRACE_SECONDS
            assert not await past.allows(JOB, "node-a", {"worker-0"})

    asyncio.run(story())


def test_every_other_token_is_refused(cluster, controller, account, job):
    good = account.token("node-a")
    assert push(controller, account.aged(good, 60), batch(job)) == [Ack(sequence=1)]
    orphan = account.token("node-a", pod_name="deleted")
    account.namespace.delete_pod("deleted")
    admin = json.loads(cluster.kubeconfig.read_text())["users"][0]["user"]["token"]
    before = stored(controller)
    for token, code, reason in [
        ("", UNAUTHENTICATED, "wants a token"),
        ("nonsense", UNAUTHENTICATED, "not valid"),
        (account.aged(good, 7200), UNAUTHENTICATED, "expired"),
        (account.token("node-a", audience=None), UNAUTHENTICATED, "audience"),
        (admin, UNAUTHENTICATED, "not valid"),
        (account.token("node-b"), DENIED, "is of node node-b, not node-a"),
        (account.token(node=None), DENIED, "names no node"),
        (Account(cluster).token("node-a"), DENIED, "is not the agents' account"),
        (orphan, UNAUTHENTICATED, "not valid"),
    ]:
        with pytest.raises(grpc.RpcError) as failure:
            push(controller, token, batch(job))
        assert (failure.value.code(), reason in failure.value.details()) == (code, True), reason
    assert stored(controller) == before


def test_neither_end_speaks_to_a_stranger(controller, job, tmp_path):
    (tmp_path / "other.crt").write_bytes(Authority().pem)
    for credentials in (
        Credentials(),
        Credentials(tmp_path / "other.crt"),
        Credentials(controller.ca, server_name="another.example"),
    ):
        with credentials.channel(controller.address) as channel:
            with pytest.raises(grpc.RpcError) as failure:
                list(pushing(channel)(iter([batch(job)])))
            assert failure.value.code() is grpc.StatusCode.UNAVAILABLE


def test_tokens_and_certificates_rotate_under_running_services(
    controller, account, job, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(uplink_module, "STREAM_SECONDS", 0)
    token, ca, successor = tmp_path / "token", tmp_path / "ca.crt", Authority()

    def complains(text):
        eventually(lambda: text in caplog.text, f"the complaint {text!r}")
        assert len(uplink.backlog) == 1

    caplog.set_level("DEBUG", uplink_module.log.name)
    with Uplink(controller.address, Credentials(ca, token)) as uplink:
        uplink.send(batch(job, 1))
        complains(f"cannot read {ca}")
        token.write_text(account.aged(account.token("node-a"), 7200))
        ca.write_bytes(controller.ca.read_bytes())
        complains("expired")
        token.write_text(f"{account.token('node-a')}\r\n")
        assert uplink.backlog.wait_empty(60)

        # Half of a new pair is there, so the old pair is still served.
        successor.issue(tmp_path)
        (controller.folder / "tls.crt").write_bytes((tmp_path / "tls.crt").read_bytes())
        assert push(controller, token.read_text().strip(), batch(job)) == [Ack(sequence=1)]
        (controller.folder / "tls.key").write_bytes((tmp_path / "tls.key").read_bytes())
        with pytest.raises(grpc.RpcError):
            push(controller, token.read_text().strip(), batch(job))
        for file in (ca, controller.ca):
            file.write_bytes(file.read_bytes() + successor.pem)
        for sequence in (2, 3):  # A stream that was open may still carry the first.
            uplink.send(batch(job, sequence))
            assert uplink.backlog.wait_empty(60)
    assert (uplink.delivered, uplink.refused) == (3, 0)


def test_without_redis_it_is_alive_but_not_ready(controller):
    controller.redis.kill()
    unready = 503, "Redis does not answer, or takes no writes\n"
    eventually(lambda: get(controller.http, "/readyz") == unready, "503")
    assert get(controller.http, "/healthz")[0] == 200
    controller.redis.start()
    eventually(lambda: get(controller.http, "/readyz")[0] == 200, "it to be ready again")


class Intermittent:
    def __init__(self, client):
        self._client, self.is_away, self.requests = client, False, 0

    def request(self, *arguments):
        self.requests += 1
        if self.is_away:
            raise ApiError("No answer.")
        return self._client.request(*arguments)


def test_a_known_token_outlasts_the_api_server_but_not_its_own_expiry(cluster, account):
    client, now, token = Intermittent(cluster.client), [time.time()], account.token("node-a")
    reviewer = Reviewer(client, account.flag, clock=lambda: now[0])

    async def story():
        assert [await reviewer.node_of(token) for _ in range(3)] == ["node-a"] * 3
        assert client.requests == 1
        client.is_away, now[0] = True, now[0] + REVIEW_SECONDS + 1
        while client.requests == 1:
            assert await reviewer.node_of(token) == "node-a"
            await asyncio.sleep(0.05)
        assert await reviewer.node_of(token) == "node-a"
        now[0] += 3600
        with pytest.raises(Denied) as denial:
            await reviewer.node_of(token)
        assert denial.value.code is grpc.StatusCode.UNAVAILABLE

    asyncio.run(story())


@pytest.mark.long
def test_a_stream_loses_its_right_when_its_pod_is_deleted(cluster, account):
    now, token = [time.time() - 10**5], account.token("node-a", pod_name="doomed")
    reviewer = Reviewer(cluster.client, account.flag, clock=lambda: now[0])

    async def story():
        assert await reviewer.node_of(token) == "node-a"
        account.namespace.delete_pod("doomed")
        for _ in range(120):  # The API server itself remembers a verdict for ten seconds.
            now[0] += REVIEW_SECONDS
            await reviewer.node_of(token)
            await asyncio.sleep(0.5)

    with pytest.raises(Denied, match="not valid"):
        asyncio.run(story())


def test_a_pod_that_has_left_counts_for_as_long_as_an_agent_buffers():
    now, monitored = [0.0], [{JOB: MonitoredJob("llama", JOB, PODS)}]
    placements = Placements(lambda: monitored[-1], clock=lambda: now[0])
    placements.follow()
    monitored.append({JOB: MonitoredJob("llama", JOB, (Pod("worker-0", "uid-2", "node-c"),))})

    def nodes_of(pod):
        return [node for node in "abc" if placements.allowed_for(JOB, f"node-{node}", [pod])]

    assert (nodes_of("worker-0"), nodes_of("worker-1")) == (["a", "c"], ["b"])
    now[0] += GRACE_SECONDS + 1
    assert (nodes_of("worker-0"), nodes_of("worker-1")) == (["c"], [])
    monitored.append({})
    assert nodes_of("worker-0") == ["c"]
    now[0] += GRACE_SECONDS + 1
    assert nodes_of("worker-0") == []


@pytest.mark.parametrize("text", ["ops/agent", " Ops:agent\n", "system:serviceaccount:ops:agent"])
def test_an_account_may_be_written_in_the_usual_ways(text):
    assert user_name(text) == "system:serviceaccount:ops:agent"


def test_a_token_is_never_sent_or_asked_for_in_the_clear(tmp_path):
    from gpusleuth_controller.service import Options

    with pytest.raises(BadInput, match="--tls-ca"):
        Credentials(token_file=tmp_path)
    with pytest.raises(BadInput, match="--tls-dir"):
        Options(agent_account="ops/agent")
    with pytest.raises(BadInput, match="NAMESPACE/NAME"):
        Options(tls_dir=tmp_path, agent_account="agent")
