"""Parts of the services, run in a thread of the test, and messages for them."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from gpusleuth_controller.ingest import server
from gpusleuth_controller.store.keys import JobKeys
from gpusleuth_core.batches import BATCH_VERSION, Ack, Batch, FeatureBatch
from gpusleuth_core.columns.summariser import Summariser
from gpusleuth_core.findings import (
    Alternative,
    Cause,
    Culprit,
    Evidence,
    Finding,
    Impact,
    Phase,
    Severity,
    Status,
    Symptom,
    timestamp,
)
from gpusleuth_core.transport import PUSH_METHOD
from support.simulated_job import JOB
from support.waiting import eventually


@contextmanager
def running(part):
    """Runs `part(stop)`, and raises what it raised."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(part, stop)
        try:
            yield
        finally:
            stop.set()
        future.result()


@contextmanager
def running_ingest(redis_server, port, **options):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    address = f"127.0.0.1:{port}"
    with running(partial(server.serve, redis_server.url, address, **options)):
        eventually(listening, "ingest to listen")
        yield address


def empty_window(sequence, job=JOB, **fields):
    usual = {"version": BATCH_VERSION, "node": "node-a", "agent_run": "run", "end_ns": 1}
    return FeatureBatch(job=job.message(), sequence=sequence, **{**usual, **fields})


def empty_batch(sequence, job=JOB, ranks=(), **fields):
    summarised = Summariser().summarise(empty_window(sequence, job, ranks=ranks))
    return Batch(**{field.name: value for field, value in summarised.ListFields()} | fields)


def pushing(channel):
    """Takes batches and gives their acknowledgements, on a new stream at each call."""

    def push(batches, **options):
        messages = (batch.SerializeToString() for batch in batches)
        return channel.stream_stream(PUSH_METHOD, bytes, Ack.FromString)(messages, **options)

    return push


def stored_sequences(redis_server, job=JOB):
    entries = redis_server.client.xrange(JobKeys.of(job).batches)
    return [Batch.FromString(fields[b"batch"]).sequence for _, fields in entries]


def full_finding(job=JOB, name="llama-1", **changes):
    """Every field has a value."""
    status = {
        "phase": Phase.ACTIVE,
        "symptom": Symptom.SLOWDOWN,
        "cause": Cause.CPU_INTERFERENCE,
        "severity": Severity.WARNING,
        "confidence": 93,
        "summary": "Rank 3 shares its CPU.",
        "culprit": Culprit(3, "llama-worker-2", "gpu-17", 4242, "GPU-0a1b", "mlx5_0"),
        "impact": Impact(41, 812),
        **dict.fromkeys(("started_at", "detected_at", "diagnosed_at"), timestamp(1.7e9 + 0.25)),
        "resolved_at": timestamp(1.7e9 + 60),
        "chain": ["A neighbour runs on CPU 3.", "Rank 3 waits for its CPU."],
        "evidence": [Evidence(signal="delay", baseline=0.01, observed=0.5, unit="share")],
        "alternatives": [Alternative(Cause.CPU_THROTTLED, 5)],
        "action": "Move the neighbour.",
    }
    return Finding(name, job, Status(**{**status, **changes}))
