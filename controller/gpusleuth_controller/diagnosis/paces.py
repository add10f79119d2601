"""Each rank's step and phases over the last few seconds, for a live view."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from gpusleuth_controller.diagnosis.history.frames import Frame, Part
from gpusleuth_controller.diagnosis.history.ranks import Node
from gpusleuth_core.columns.rows import Row
from gpusleuth_core.paces import RankPace, in_rank_order

_AVERAGED_SECONDS = 1.75
_LATELY_SECONDS, _LATELY_STEPS = 10.0, 3  # A job that has stopped must not keep its pace.


def _paces(latest: Part, stepped: Sequence[Part]) -> Iterator[RankPace]:
    for member in latest.roster.members:
        places = ((part, part.roster.positions.get(member.pid)) for part in stepped)
        frames = [Frame.of(part, position) for part, position in places if position is not None]
        if not (frames := [frame for frame in frames if frame.kind]):
            continue
        last, since = frames[-1], min(latest.end - _AVERAGED_SECONDS, frames[-1].start)
        rows = [frame.row for frame in frames if frame.kind == last.kind and frame.end > since]
        sums = Row(*map(sum, zip(*rows, strict=True)))
        longest = _LATELY_STEPS * sums.period / (sums.steps or 1)
        if sums.steps > 0 and latest.end - last.end <= max(_LATELY_SECONDS, longest):
            times = sums.own + sums.wait, sums.data, sums.forward, sums.backward, sums.wait
            per_step = (float(f"{each / sums.steps:.3g}") for each in (*times, sums.optimizer))
            yield RankPace(member.rank, member.pod, latest.node, *per_step)


def paces_later(nodes: Iterable[Node]) -> Callable[[], list[RankPace]] | None:
    """What gives the paces as of now, in any thread. None if no rank has made a step lately."""
    parts = [(node.latest, node.stepped_parts) for node in nodes if node.stepped_parts]
    is_now = (latest is stepped[-1] or any(_paces(latest, stepped)) for latest, stepped in parts)
    if not any(is_now):
        return None
    return lambda: in_rank_order(pace for each in parts for pace in _paces(*each))
