"""What the first version sent and stored still opens, and it can read what we send."""

import gzip
import json
import math
import re
from base64 import b64decode

import msgspec
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from gpusleuth_cli.local.session import LocalSession
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.store.leases import Lease
from gpusleuth_controller.store.reads import Store
from gpusleuth_controller.worker.job_session import JobSession
from gpusleuth_core import features_pb2
from gpusleuth_core.batches import Ack, Arrival, FeatureBatch
from gpusleuth_core.columns.conversion import expand, stored_batch
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.errors import BadInput
from gpusleuth_core.findings import Finding
from gpusleuth_core.recordings import pack, read_recording
from gpusleuth_core.validation import flaw, refusal, sanitise
from support.feeding import numbers_of
from support.paths import ROOT
from support.services import empty_window
from support.simulated_job import JOB, SimulatedJob

GOLDEN = ROOT / "tests" / "golden" / "v1"
OLD_SCHEMA = FileDescriptorProto.FromString((GOLDEN / "features.descriptor").read_bytes())


def promises(schema):
    """Every field and enum value, with all that decides its place on the wire."""

    def of(message, path):
        path = f"{path}.{message.name}"
        for f in message.field:
            yield path, f.name, f.number, f.type, f.type_name, f.label, f.proto3_optional
        for enum in message.enum_type:
            yield from ((path, enum.name, value.name, value.number) for value in enum.value)
        for nested in message.nested_type:
            yield from of(nested, path)

    # Agents and controllers upgrade together, so the call and its envelope are no promise.
    messages = (message for message in schema.message_type if message.name != "PackedBatch")
    return set().union(*(of(message, schema.package) for message in messages))


def test_the_wire_format_has_only_grown():
    today = FileDescriptorProto.FromString(features_pb2.DESCRIPTOR.serialized_pb)
    assert len(promises(OLD_SCHEMA)) > 90
    assert promises(OLD_SCHEMA) - promises(today) == set()


@pytest.mark.parametrize(("name", "kind"), [("batch", FeatureBatch), ("ack", Ack)])
def test_an_old_message_means_what_it_meant(name, kind):
    message = kind.FromString((GOLDEN / f"{name}.bin").read_bytes())
    meant = json.loads((GOLDEN / f"{name}.json").read_text())
    assert json_format.MessageToDict(message, preserving_proto_field_name=True) == meant


def test_an_old_batch_in_redis_is_taken_whole():
    window = FeatureBatch.FromString(data := (GOLDEN / "batch.bin").read_bytes())
    batch = stored_batch(data, Summarisers())
    assert (refusal(batch, len(data)), batch.skipped) == ("", 0)
    for rank, was in zip(expand(batch).ranks, window.ranks, strict=True):
        assert numbers_of(rank) == pytest.approx(numbers_of(was), rel=1e-3)


def test_the_old_schema_reads_a_recording_of_today():
    (pool := descriptor_pool.DescriptorPool()).Add(OLD_SCHEMA)
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("gpusleuth.v1.FeatureBatch"))
    old = kind.FromString(next(SimulatedJob().arrivals(1))[0].SerializeToString())
    assert (old.version, old.node, len(old.ranks[1].steps)) == (1, "node-0", 4)


def test_a_later_agents_fields_and_signals_cost_nothing_else():
    batch, _ = next(SimulatedJob().arrivals(1))
    known = batch.SerializeToString()
    batch.shared.readings.add(signal="signal_of_the_future", value=1)
    field_1000 = b"\xc0\x3e\x01"
    later = FeatureBatch.FromString(batch.SerializeToString() + field_1000)
    assert (flaw(later), sanitise(later)) == ("", 1)
    later.DiscardUnknownFields()
    assert later.ranks == FeatureBatch.FromString(known).ranks


def load_old_redis(client):
    for key, content in json.loads(
        gzip.decompress((GOLDEN / "redis.json.gz").read_bytes())
    ).items():
        for member in content.get("set", ()):
            client.sadd(key, b64decode(member))
        for field, value in content.get("hash", {}).items():
            client.hset(key, field, b64decode(value))
        for entry, fields in content.get("stream", {}).items():
            client.xadd(key, {field: b64decode(value) for field, value in fields.items()}, entry)


def test_old_state_in_redis_resumes_with_its_models_and_open_findings(redis_server, caplog):
    load_old_redis(redis_server.client)
    store, stories = Store(redis_server.client), {}

    def outbox(lease):
        [finding] = (Finding.of(msgspec.json.decode(d)) for d in lease.unpublished().values())
        return finding

    assert len(store.tracked_findings()) == 4
    for job in store.jobs():
        held = JobSession(lease := Lease.take(store.redis, job, 300), taken_at=0)
        before = outbox(lease)
        assert (before.status.phase, held.is_calm) == ("Active", False)
        held.feed(store.read({lease.keys.batches: held.cursor}, 1)[lease.keys.batches])
        held.update_progress()
        held.save()
        after = outbox(lease)
        assert (after.name, after.status.culprit) == (before.name, before.status.culprit)
        stories[job.name] = after.status.cause, after.status.phase, held.progress.model
    assert caplog.messages == []
    assert stories == {
        "slow": ("CPUInterference", "Resolved", "Ready"),
        "hung": ("RankStalled", "Resolved", "Ready"),
        "blocked": ("KernelBlocked", "Resolved", "Ready"),
        "broken": ("GPUFault", "Active", "Ready"),
    }


def old_snapshots():
    stored = json.loads(gzip.decompress((GOLDEN / "redis.json.gz").read_bytes())).values()
    hashes = (content.get("hash", {}) for content in stored)
    return [b64decode(fields["snapshot"]) for fields in hashes if "snapshot" in fields]


def test_an_old_snapshot_keeps_its_baselines_and_incidents_and_gains_a_model():
    assert len(old_snapshots()) == 4
    for snapshot in old_snapshots():
        upgraded = Diagnoser.restore(JOB, snapshot).snapshot()
        assert Diagnoser.restore(JOB, upgraded).snapshot() == upgraded
        [old], [new] = (msgspec.msgpack.decode(s)["cohorts"].values() for s in (snapshot, upgraded))
        for field in ("name", "job") if old["incident"] else ():
            assert new["incident"]["finding"][field] == old["incident"]["finding"][field]
        [before], [after] = old["detectors"].values(), new["detectors"].values()
        assert (after["age"], len(after["recent"])) == (
            len(before["learned"]),
            len(before["recent"]),
        )
        assert after["model"]["modes"]
        for name in ("usual", "best"):
            pace = before[name]["pace"]
            assert (after[name]["pace"], after[name]["end"]) == (pace, before[name]["end"])
            assert math.exp(after[name]["level"]) == pytest.approx(pace, rel=0.01)


@pytest.mark.parametrize("damage", [{"learned": []}, {"learned": 7}, {"best": {"pace": 0}}])
def test_a_damaged_old_snapshot_is_refused(damage):
    state = msgspec.msgpack.decode(old_snapshots()[0])
    for cohort in state["cohorts"].values():
        for detector in cohort["detectors"].values():
            detector |= damage
    with pytest.raises(ValueError, match="not a snapshot"):
        Diagnoser.restore(JOB, msgspec.msgpack.encode(state))


def test_an_old_recording_gives_its_finding(caplog):
    with LocalSession() as session:
        for arrival in read_recording(GOLDEN / "job.rec"):
            session.receive(arrival)
    [status] = [finding.status for finding in session.findings.values()]
    assert (status.cause, status.culprit.rank, status.phase) == ("CPUInterference", 1, "Resolved")
    assert caplog.messages == []


def test_a_recording_of_today_is_framed_as_the_old_one_is():
    old = gzip.decompress((GOLDEN / "job.rec").read_bytes())
    assert gzip.decompress(pack(read_recording(GOLDEN / "job.rec"))) == old


def test_a_recording_with_later_batches_is_refused(tmp_path):
    (tmp_path / "later").write_bytes(pack([Arrival(at=1, batch=empty_window(1, version=2))]))
    with pytest.raises(BadInput, match="later gpusleuth; upgrade"):
        list(read_recording(tmp_path / "later"))


def test_a_later_snapshot_is_named_as_such_and_the_job_is_learned_again(redis_server, caplog):
    lease = Lease.take(redis_server.client, JOB, 300)
    state = msgspec.msgpack.decode(Diagnoser(JOB).snapshot())
    lease.save(msgspec.msgpack.encode({**state, "version": 3}), b"0-0", [], {})
    assert JobSession(lease, taken_at=0).is_calm
    assert "anew" in caplog.text and "unknown version 3" in caplog.text


def test_nothing_of_ours_is_pickled():
    sources = list(ROOT.glob("*/gpusleuth_*/**/*.py"))
    unpickling = re.compile(r"^\s*(import|from) (\w*pickle|marshal|shelve|joblib|dill)\b", re.M)
    assert len(sources) > 200
    # Only PyTorch's own dumps are, and their reader loads no global: see cli/test_postmortem.py.
    restricted = ROOT / "controller/gpusleuth_controller/offline/postmortem/unpickling.py"
    assert [source for source in sources if unpickling.search(source.read_text())] == [restricted]
