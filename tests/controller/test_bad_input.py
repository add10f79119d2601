"""Batches and recordings that no healthy agent would make."""

import gzip
import math
import random

import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given
from hypothesis import strategies as st

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.batches import Arrival, FeatureBatch
from gpusleuth_core.errors import BadInput
from gpusleuth_core.findings import Finding
from gpusleuth_core.recordings import pack, read_recording
from gpusleuth_core.signals import scheduler
from gpusleuth_core.validation import GROUPS_LIMIT, flaw, sanitise, sanitise_ranks
from support.feeding import feed
from support.paths import ROOT
from support.simulated_job import JOB, SimulatedJob

READING, SERIES = scheduler.CPU_TIME.name, scheduler.RUN_DELAY.name
ARRIVALS = [Arrival(at=at, batch=batch) for batch, at in SimulatedJob(ranks=1).arrivals(2)]
UNPACKED = gzip.decompress(pack(ARRIVALS))


def spoil_with_every_kind(batch):
    """Returns how many things it added."""
    rank, start, count = batch.ranks[0], batch.start_ns, 0
    for place in (rank.measurements, batch.shared):
        for value in (math.nan, math.inf, -math.inf):
            place.readings.add(signal=READING, value=value)
            place.series.add(signal=SERIES, start_ns=start, values=[0, value])
        place.series.add(signal=SERIES, start_ns=start, values=[1] * 7000)
        place.series.add(signal=SERIES, start_ns=-(2**63), values=[1])
        for items in (place.readings, place.series, place.events):
            items.add(signal="no_such_signal")
        count += 11
    for wrong in (
        {"duration_ns": 0},
        {"duration_ns": -1},
        {"duration_ns": 2**63 - 1},
        {"data_ns": -1},
        {"start_ns": 2**63 - 1},
    ):
        rank.steps.add(**{"start_ns": start, "duration_ns": 1000, **wrong})
    rank.collectives.add(arrival_ns=2**63 - 1)
    rank.collectives.add(arrival_ns=start, waited_ns=-1)
    rank.collectives.add(arrival_ns=start, size=2**32 - 1)
    rank.kernels.shape.append(0)
    batch.ranks.add(pid=rank.pid)
    impossible_groups = (
        {"completed": 3},
        {"started": 3},
        {"enqueued": 2**64 - 1},
        {"device_seconds": math.nan},
        {"name": "n" * 33},
        {"description": "\x1b[2J"},
        {"members": [{"count": 0}]},
        {"members": [{"count": 2, "stride": 0}]},
        {"members": [{"count": 2**32 - 1, "stride": 1}]},
        {"members": [{"count": 4, "stride": 1}] * 2},
        {"members": [{"first": first, "count": 1} for first in range(300)]},
        {"unfinished": [{}] * 5},
        {"unfinished": [{"peer": 2**31}]},
        {"unfinished": [{"sources": range(33)}]},
        {"unfinished": [{"shape": "1" * 33}]},
    )
    for wrong in impossible_groups:
        rank.groups.add(**{"name": "0", "enqueued": 2, **wrong})
    return count + 10 + len(impossible_groups)


def test_what_cannot_be_true_is_counted_and_leaves_no_trace():
    clean, _ = next(SimulatedJob().arrivals(1))
    clean.shared.SetInParent()
    spoilt = FeatureBatch.FromString(clean.SerializeToString())
    count = spoil_with_every_kind(spoilt)
    assert (sanitise(spoilt), spoilt) == (count, clean)


def test_signals_that_were_left_unvetted_change_no_finding():
    def findings(vet):
        job, diagnoser, found = SimulatedJob(ranks=2), Diagnoser(JOB), []
        for job.ranks[0].neighbour, seconds in ((0, 12), (0.5, 5)):
            for batch, at in job.arrivals(seconds):
                vet(batch)
                found += feed(diagnoser, batch, at)
        return found

    def spoil(batch):
        spoil_with_every_kind(batch)
        sanitise_ranks(batch)

    assert findings(spoil) == findings(sanitise) != []


def test_an_absurd_rank_or_world_size_is_unknown():
    batch, _ = next(SimulatedJob().arrivals(1))
    batch.ranks[0].rank = batch.ranks[1].world_size = 2**32 - 1
    assert sanitise(batch) == 2
    assert [(r.HasField("rank"), r.HasField("world_size")) for r in batch.ranks] == [
        (False, True),
        (True, False),
    ]


def test_a_rank_in_too_many_groups_is_in_none():
    batch, _ = next(SimulatedJob().arrivals(1))
    for rank, count in zip(batch.ranks, (GROUPS_LIMIT, GROUPS_LIMIT + 1), strict=False):
        for name in range(count):
            rank.groups.add(name=str(name), members=[{"count": 1 << 18, "stride": 1}])
    assert sanitise_ranks(batch) == GROUPS_LIMIT + 1
    assert [len(rank.groups) for rank in batch.ranks[:2]] == [GROUPS_LIMIT, 0]


@pytest.mark.parametrize("name", ["h100-nccl-healthy.rec", "lab/transformer.rec"])
def test_nothing_of_a_real_run_is_skipped(name, caplog):
    assert len(list(read_recording(ROOT / "tests" / "recordings" / name))) > 20
    assert caplog.messages == []


def test_a_recording_says_what_it_skipped(tmp_path, caplog):
    arrivals = [Arrival.FromString(arrival.SerializeToString()) for arrival in ARRIVALS]
    count = spoil_with_every_kind(arrivals[0].batch)
    arrivals[1].batch.end_ns = 0
    (tmp_path / "spoilt").write_bytes(pack(arrivals))
    assert [arrival.batch.sequence for arrival in read_recording(tmp_path / "spoilt")] == [1, 3, 4]
    assert f"1 malformed batches and {count} unknown or impossible values" in caplog.text


def test_an_unpacked_recording_that_was_cut_reads_up_to_the_cut(tmp_path, caplog):
    whole = len(gzip.decompress(pack(ARRIVALS[:2])))
    for size in range(whole + 1, whole + 200):
        caplog.clear()
        (tmp_path / "cut").write_bytes(UNPACKED[:size])
        assert list(read_recording(tmp_path / "cut")) == ARRIVALS[:2]
        assert "cut short" in caplog.text


@st.composite
def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 8))] = draw(st.binary(max_size=8))
    return bytes(data)


@given(data=damaged(UNPACKED) | damaged(UNPACKED).map(gzip.compress) | damaged(pack(ARRIVALS)))
def test_a_damaged_recording_gives_sound_batches_or_a_sentence(data, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "damaged.rec").write_bytes(data)
    try:
        for arrival in read_recording(path):
            assert not arrival.HasField("batch") or (
                flaw(arrival.batch),
                sanitise(arrival.batch),
            ) == (
                "",
                0,
            )
    except BadInput as error:
        assert str(error).startswith(str(path))


_EXTREMES = {
    FieldDescriptor.CPPTYPE_INT32: [0, -1, 2**31 - 1],
    FieldDescriptor.CPPTYPE_ENUM: [0, -1, 2, 99],
    FieldDescriptor.CPPTYPE_UINT32: [0, 1, 2**18, 2**32 - 1],
    FieldDescriptor.CPPTYPE_INT64: [0, 1, -1, 10**14, 2**63 - 1, -(2**63)],
    FieldDescriptor.CPPTYPE_UINT64: [0, 2**64 - 1],
    FieldDescriptor.CPPTYPE_DOUBLE: [0, -1, 5e-324, 1.7e308, -1.7e308, math.inf, math.nan],
    FieldDescriptor.CPPTYPE_FLOAT: [0, -1, 3e38, math.inf, math.nan],
    FieldDescriptor.CPPTYPE_STRING: ["", "{0} %s \0\x1b"],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
}


def scramble(message, dice):
    """Gives one field, at any depth, an extreme value."""
    fields = [field for field in message.DESCRIPTOR.fields if field.name != "details"]
    parts = [f for f, _ in message.ListFields() if f.message_type and f in fields]
    if parts and dice.random() < 0.8:
        part = getattr(message, (field := dice.choice(parts)).name)
        return scramble(dice.choice(part) if field.is_repeated else part, dice)
    if not (plain := [field for field in fields if not field.message_type]):
        return None
    value = dice.choice(_EXTREMES[(field := dice.choice(plain)).cpp_type])
    if field.is_repeated:
        return getattr(message, field.name).append(value)
    return setattr(message, field.name, value)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 200))]
)
def test_whatever_passes_is_diagnosed_without_error_into_valid_findings(seed):
    job, diagnoser, dice = SimulatedJob(ranks=2, per_node=1), Diagnoser(JOB), random.Random(seed)
    findings, taken = [], 0
    for job.ranks[1].neighbour, seconds in ((0, 12), (0.5, 8)):
        for batch, at in job.arrivals(seconds):
            job.ranks[0].call("all_reduce", batch.sequence, waited_ns=1000)
            for _ in range(3):
                scramble(batch if dice.random() < 0.1 else dice.choice(batch.ranks), dice)
            if not flaw(batch):
                (sanitise if seed % 2 else sanitise_ranks)(batch)
                findings, taken = findings + feed(diagnoser, batch, at), taken + 1
    findings += Diagnoser.restore(JOB, diagnoser.snapshot()).finish(job.now)
    assert taken > 40
    assert [Finding.of(each.resource()).status for each in findings] == [f.status for f in findings]
