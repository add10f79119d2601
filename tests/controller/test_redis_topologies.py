"""Ingest and a worker on real Valkeys: behind a name that moves, Sentinels, and a cluster."""

import time
from contextlib import contextmanager, suppress
from functools import partial

import msgspec
import pytest
import redis

from gpusleuth_agent.cluster.uplink import Uplink
from gpusleuth_controller.ingest import server as ingest
from gpusleuth_controller.store.connections import RedisAccess, connect, eviction_problem
from gpusleuth_controller.store.keys import JobKeys
from gpusleuth_controller.store.reads import Store
from gpusleuth_controller.worker.job_loop import Pace
from gpusleuth_controller.worker.replica import Worker
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.errors import BadInput, SleuthError
from gpusleuth_core.signals import kernel_log
from gpusleuth_core.vitals import Vitals
from support.identities import Authority
from support.relays import Relay
from support.servers import Server, free_port, installed, program
from support.services import empty_window, running
from support.simulated_job import JOB
from support.waiting import eventually

PASSWORD = "s3cret"
JOBS = [JOB._replace(name=f"job-{number}") for number in range(8)]


@pytest.fixture
def ca(request, tmp_path):
    """None, unless the test asks for TLS."""
    if not getattr(request, "param", False):
        return None
    (authority := Authority()).issue(tmp_path)
    (tmp_path / "ca.crt").write_bytes(authority.pem)
    return tmp_path / "ca.crt"


def access_to(place, ca=None, topology=""):
    return RedisAccess(f"{'rediss' if ca else 'redis'}{topology}://{place}", PASSWORD, ca=ca)


def listening(port, ca):
    if not ca:
        return [f"port {port}"]
    files = {"cert": "tls.crt", "key": "tls.key", "ca-cert": "ca.crt"}
    lines = ["port 0", f"tls-port {port}", "tls-auth-clients no", "tls-replication yes"]
    return [*lines, "tls-cluster yes", *(f"tls-{k}-file {ca.parent / files[k]}" for k in files)]


@pytest.fixture
def start(tmp_path, stack, ca):
    def start(*lines, flags=(), password=PASSWORD):
        folder = tmp_path / str(port := free_port())
        folder.mkdir()
        own = ("bind 127.0.0.1", *listening(port, ca), f"dir {folder}", f'requirepass "{password}"')
        copying = () if flags else (f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0")
        (folder / "conf").write_text("\n".join((*own, *copying, *lines)) + "\n")
        server = Server(
            folder / "log",
            *(program("valkey-server"), folder / "conf", *flags),
            ready=lambda s: "Ready to accept" in s.output() or "+monitor" in s.output(),
        )
        server.port = port
        options = {"password": password or None, "ssl": bool(ca), "ssl_ca_certs": ca}
        server.client = redis.Redis("127.0.0.1", port, protocol=2, **options)
        return stack.enter_context(server)

    return start


def start_pair(start):
    primary = start()
    replica = start(f"replicaof 127.0.0.1 {primary.port}")
    eventually(lambda: replica.client.info()["master_link_status"] == "up", "the replica")
    return primary, replica


class Pipeline:
    """From an agent's uplink to the outboxes."""

    def __init__(self, client, uplink, vitals):
        self._client, self._uplink, self.vitals, self._sent = client, uplink, vitals, 0

    def fail(self, pci):
        for job in JOBS:
            self._sent += 1
            batch = empty_window(self._sent, job, start_ns=time.monotonic_ns() - 10**8)
            batch.end_ns = batch.start_ns + 10**8
            batch.shared.events.add(signal=kernel_log.XID.name, subject=pci, details={"xid": "79"})
            self._uplink.send(Summarisers().summarise(batch))

    def expect(self, *gpus):
        def found(job):
            findings = map(msgspec.json.decode, self._client.hvals(JobKeys.of(job).outbox))
            return sorted(each["status"]["culprit"]["gpu"] for each in findings)

        def have_all():
            with suppress(redis.RedisError):
                return all(found(job) == list(gpus) for job in JOBS)

        eventually(have_all, f"every job to have one finding each for {gpus}", timeout=90)


@contextmanager
def pipeline(access):
    client = connect(access)
    address, vitals = f"127.0.0.1:{free_port()}", Vitals()
    worker = Worker(Store(client), lambda job: True, lambda lease: None, Pace(upkeep=0.1))
    serve = partial(ingest.serve, access.as_found_by(client), address, vitals=vitals)
    with running(serve), running(worker.run), Uplink(address) as uplink:
        yield (whole := Pipeline(client, uplink, vitals))
        assert len(Store(client).tracked_findings()) >= len(JOBS)
        Store(client).check_writable()
        assert whole.vitals.why_not_ready() == []


def await_copy(primary, replica):
    offset = primary.client.info()["master_repl_offset"]
    eventually(lambda: replica.client.info()["slave_repl_offset"] >= offset, "the replica's copy")


@pytest.mark.parametrize("ca", [True, pytest.param(False, marks=pytest.mark.long)], indirect=True)
def test_a_managed_service_whose_name_moves_to_the_replica(start, ca):
    primary, replica = start_pair(start)
    with Relay(primary.port) as name, pipeline(access_to(name.address, ca)) as whole:
        whole.fail("0000:1a:00")
        whole.expect("0000:1a:00")
        primary.client.execute_command("FAILOVER")
        eventually(lambda: replica.client.info()["role"] == "master", "the failover")
        eventually(
            lambda: "takes no writes" in str(whole.vitals.why_not_ready()), "it to be unready"
        )
        whole.fail("0000:2a:00")
        name.ports = [replica.port]
        whole.expect("0000:1a:00", "0000:2a:00")
        eventually(lambda: not whole.vitals.why_not_ready(), "it to be ready")


@pytest.mark.long
@pytest.mark.parametrize(("password", "ca"), [(PASSWORD, True), ("", False)], indirect=["ca"])
def test_sentinels_whose_primary_dies(start, password, ca):
    primary, replica = start_pair(start)
    settings = (f"monitor jobs 127.0.0.1 {primary.port} 2", f"auth-pass jobs {PASSWORD}")
    settings += ("down-after-milliseconds jobs 2000", "failover-timeout jobs 5000")
    lines = [f"sentinel {setting}" for setting in settings]
    sentinels = [start(*lines, flags=["--sentinel"], password=password) for _ in range(3)]
    eventually(lambda: all(s.output().count("+sentinel ") == 2 for s in sentinels), "a quorum")
    hosts = ",".join(f"127.0.0.1:{each.port}" for each in sentinels)
    with pytest.raises(SleuthError, match="No Sentinel knows a primary named 'typo'") as failure:
        connect(access_to(f"{hosts}/typo", ca, "+sentinel"))
    assert PASSWORD not in str(failure.value)
    with pipeline(access_to(f"{hosts}/jobs/1", ca, "+sentinel")) as whole:
        whole.fail("0000:1a:00")
        whole.expect("0000:1a:00")
        await_copy(primary, replica)
        primary.kill()
        sentinels[0].kill()
        whole.fail("0000:2a:00")
        whole.expect("0000:1a:00", "0000:2a:00")
        eventually(lambda: not whole.vitals.why_not_ready(), "it to be ready")
    assert list(replica.client.info("keyspace")) == ["db1"]


def start_cluster(start, primaries):
    settings = ("cluster-enabled yes", "cluster-node-timeout 2000")
    nodes = [start(*settings, f"cluster-port {(bus := free_port())}") for _ in range(primaries)]
    for number, node in enumerate(nodes):
        first, end = (16384 * each // primaries for each in (number, number + 1))
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
    meet = ("CLUSTER", "MEET", "127.0.0.1", nodes[-1].port, bus)
    for node in nodes[:-1]:
        node.client.execute_command(*meet)
    eventually(lambda: all("state changed: ok" in n.output() for n in nodes), "the cluster")
    return nodes, lambda: start(*settings, f"cluster-port {free_port()}"), meet


@pytest.mark.long
@pytest.mark.parametrize("ca", [True, False], indirect=True)
def test_a_cluster_that_loses_a_primary_and_then_all_its_nodes(start, ca):
    nodes, another, meet = start_cluster(start, 3)
    replica, first = another(), nodes[0].client.execute_command("CLUSTER", "MYID")
    replica.client.execute_command(*meet)
    eventually(lambda: first in replica.client.execute_command("CLUSTER", "NODES"), "the nodes")
    replica.client.execute_command("CLUSTER", "REPLICATE", first)
    eventually(lambda: replica.client.info()["master_link_status"] == "up", "the replica")
    for node in nodes:
        eventually(lambda n=node: b"slave" in n.client.execute_command("CLUSTER", "NODES"), "it")
    with pipeline(access_to(f"127.0.0.1:{nodes[0].port}/0", ca)) as whole:
        whole.fail("0000:1a:00")
        whole.expect("0000:1a:00")
        assert all(node.client.dbsize() for node in nodes)
        await_copy(nodes[0], replica)
        nodes[0].kill()
        whole.fail("0000:2a:00")
        whole.expect("0000:1a:00", "0000:2a:00")
        for node in (living := [replica, *nodes[1:]]):
            assert node.terminate() == 0
        eventually(whole.vitals.why_not_ready, "it to be unready")
        whole.fail("0000:3a:00")
        for node in living:
            node.start()
        whole.expect("0000:1a:00", "0000:2a:00", "0000:3a:00")
        eventually(lambda: not whole.vitals.why_not_ready(), "it to be ready")
    nodes[2].client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    client = connect(access_to(f"127.0.0.1:{nodes[1].port}", ca))
    assert "allkeys-lru" in eviction_problem(client)


@pytest.mark.long
def test_shards_behind_a_proxy_that_looks_like_one_server(start):
    [node], _, _ = start_cluster(start, 1)
    node.client.execute_command("ACL", "SETUSER", "default", "-cluster|slots", "-config")
    with pipeline(access_to(f"127.0.0.1:{node.port}")) as whole:
        whole.fail("0000:1a:00")
        whole.expect("0000:1a:00")
        eventually(lambda: not whole.vitals.why_not_ready(), "it to be ready")
    assert node.client.info("errorstats")["errorstat_CROSSSLOT"] == {"count": 1}


@pytest.mark.parametrize(
    ("settings", "is_problem"),
    [
        (("maxmemory 1gb", "maxmemory-policy volatile-lru"), True),
        (("maxmemory 1gb", "maxmemory-policy noeviction"), False),
        (("maxmemory-policy volatile-lru",), False),
    ],
)
def test_the_eviction_policy_is_read_without_config(start, settings, is_problem):
    server = start('rename-command CONFIG ""', *settings)
    problem = eviction_problem(connect(access_to(f"127.0.0.1:{server.port}")))
    assert ("set it to noeviction" in problem) == is_problem


def test_a_user_that_may_run_no_script_is_told_so_at_the_start(start):
    server = start(f"user app on >{PASSWORD} ~* +@all -@scripting")
    with pytest.raises(BadInput, match=r"allow it \+eval and the keys gpusleuth:\*"):
        connect(access_to(f"app@127.0.0.1:{server.port}"))


@pytest.mark.long
def test_redis_6_is_refused_at_the_start(tmp_path):
    old, port = installed("redis-6.2", ("redis-server 6.2.*",)) / "bin/redis-server", free_port()
    flags = ("--bind", "127.0.0.1", "--port", port, "--dir", tmp_path)
    with (
        Server(tmp_path / "log", old, *flags, ready=lambda s: "Ready to accept" in s.output()),
        pytest.raises(BadInput, match="Redis 7 or later"),
    ):
        connect(f"redis://127.0.0.1:{port}")


@pytest.mark.parametrize("rest", ["127.0.0.1:26379", "127.0.0.1:port/jobs", "/jobs"])
def test_a_sentinel_url_needs_hosts_and_a_name(rest):
    with pytest.raises(BadInput, match="HOST:26379/NAME"):
        connect(f"redis+sentinel://{rest}")
