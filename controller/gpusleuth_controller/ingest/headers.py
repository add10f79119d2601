"""All that ingest reads of a batch. The rest is stored as it came."""

from typing import NamedTuple

from google.protobuf.message import DecodeError

from gpusleuth_core.batches import Batch, JobId, StackAnswer
from gpusleuth_core.columns import roster
from gpusleuth_core.columns.rows import ROW
from gpusleuth_core.validation import refusal


class Header(NamedTuple):
    job: JobId
    node: str
    sequence: int
    pods: frozenset[str]
    is_urgent: bool  # Its agent is stopping or has a backlog, and waits for the acknowledgement.
    stacks: StackAnswer | None


class Refused(Exception):
    """The batch can never be stored."""

    def __init__(self, sequence: int, reason: str) -> None:
        super().__init__(reason)
        self.sequence = sequence


def read_header(data: bytes) -> Header:
    """Raises Refused."""
    try:
        batch = Batch.FromString(data)
    except DecodeError:
        raise Refused(0, "A message was not a batch.") from None
    if reason := refusal(batch, len(data)):
        raise Refused(batch.sequence, reason)
    try:
        members = roster.decode(batch.roster)
    except ValueError as error:
        raise Refused(batch.sequence, f"The ranks cannot be read: {error}.") from None
    ranks = len(members.members)
    if len(batch.states) != 2 * ranks or len(batch.rows) != ROW.size * ranks:
        raise Refused(batch.sequence, "A batch must have one state and one row for each rank.")
    return Header(
        JobId.of(batch),
        batch.node,
        batch.sequence,
        members.pods,
        batch.is_last or batch.waited_ms > 0,
        batch.stacks if batch.HasField("stacks") else None,
    )
