"""A recording's batches on their way to a held job, through outages, on a virtual clock."""

import itertools
from collections import Counter

import msgspec

from gpusleuth_controller.store.leases import Lease
from gpusleuth_controller.store.reads import Entry
from gpusleuth_controller.worker.job_loop import Pace
from gpusleuth_controller.worker.job_session import JobSession
from gpusleuth_core.batches import JobId
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.findings import Finding

_TRANSIT_SECONDS = 0.7  # Of a backlog, behind the other batches that its agent has on their way.


def entries(script, arrival_of, unknown_waits):
    """`arrival_of(place, made_at)` is None for a batch that was never made.

    An agent knows of the wait, but for the first `unknown_waits` batches, which lay in a socket.
    """
    arrivals, late, agents = [], Counter(), Summarisers()
    for at, place, batch in script.timed():
        if (arrived_at := arrival_of(place, at)) is not None:
            late[place] = late[place] + 1 if arrived_at > at else 0
            is_known = late[place] > unknown_waits
            batch.waited_ms = round(max(arrived_at - at - _TRANSIT_SECONDS, 0) * 1000) * is_known
            arrivals.append((round(arrived_at * 1000), agents.summarise(batch).SerializeToString()))
    arrivals.sort(key=lambda arrival: arrival[0])
    return [Entry(f"{ms}-{n}".encode(), data, ms) for n, (ms, data) in enumerate(arrivals)]


def published(client, script, arrival_of, takeover_at=None, unknown_waits=2, is_full=None):
    """At `takeover_at`, the worker dies, and another has only what it had last saved.

    `is_full(now)` says whether Redis has no room, in a silence.
    """
    client.flushall()
    lease = Lease.take(client, JobId.of(next(script.timed())[2]), 300)
    held, stream = JobSession(lease, taken_at=0), entries(script, arrival_of, unknown_waits)
    saved_at = 0

    def save_if_due(now):
        nonlocal saved_at
        if held.has_news or now - saved_at > Pace().save:
            held.save()
            saved_at = now

    def take_over_if_due(now):
        nonlocal held, takeover_at
        if takeover_at and now > takeover_at:
            held, takeover_at = JobSession(lease, taken_at=0), None
            unsaved = client.xrange(lease.keys.batches, b"(" + held.cursor)
            held.feed(Entry.of(*each) for each in unsaved)

    for earlier, entry in itertools.pairwise([stream[0], *stream]):
        for second in range(1, int(entry.arrived_at - earlier.arrived_at) + 1):
            take_over_if_due(now := earlier.arrived_at + second)
            client.config_set("maxmemory", int(bool(is_full and is_full(now))))
            held.tick(now)
            save_if_due(now)
            client.config_set("maxmemory", 0)
        take_over_if_due(entry.arrived_at)
        client.xadd(lease.keys.batches, {"batch": entry.data}, entry.id)
        held.feed([entry])
        save_if_due(entry.arrived_at)
    held.finish(stream[-1].arrived_at)
    held.save()
    return [Finding.of(msgspec.json.decode(data)).status for data in lease.unpublished().values()]
