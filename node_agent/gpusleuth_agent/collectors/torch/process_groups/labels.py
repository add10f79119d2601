"""Names a group and lists its members, in few bytes and with none of the job's free text."""

import hashlib
import re
from collections.abc import Sequence

from gpusleuth_agent.collectors.torch.process_groups.recorder import Label
from gpusleuth_core.batches import ProcessGroup
from gpusleuth_core.validation import GROUP_TEXT_LIMIT, MEMBER_RUNS_LIMIT

_PLAIN_NAME = re.compile(rb"[\w.-]{1,12}")


def identity(label: Label, members: Sequence[int]) -> ProcessGroup:
    # Cutting a name short, or replacing its characters, could give two groups the same.
    is_plain = _PLAIN_NAME.fullmatch(label.name)
    name = label.name.decode() if is_plain else hashlib.blake2s(label.name).hexdigest()[:12]
    description = re.sub(rb"[^\w.-]", b"_", label.description[:GROUP_TEXT_LIMIT]).decode()
    return ProcessGroup(name=name, description=description, members=_runs(members))


def _runs(members: Sequence[int]) -> list[ProcessGroup.Run]:
    """No runs at all, where it would take too many."""
    if isinstance(members, range):
        return [ProcessGroup.Run(first=members.start, stride=members.step, count=len(members))]
    runs: list[list[int]] = []
    last = 0
    for rank in sorted(members):
        if runs and runs[-1][2] == 1:
            runs[-1][1:] = rank - last, 2
        elif runs and rank - last == runs[-1][1]:
            runs[-1][2] += 1
        else:
            runs.append([rank, 1, 1])
        last = rank
    if len(runs) > MEMBER_RUNS_LIMIT:
        return []
    return [ProcessGroup.Run(first=first, stride=stride, count=n) for first, stride, n in runs]
