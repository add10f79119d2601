"""Ranks of tests/jobs/group_calls.py, and what PyTorch's own dump says of their groups."""

import json

from gpusleuth_agent.collectors.torch.process_groups.containers import Memory
from gpusleuth_agent.collectors.torch.process_groups.reader import Reader
from gpusleuth_agent.collectors.torch.process_groups.symbols import Symbols
from gpusleuth_agent.discovery import procfs
from support.paths import ROOT
from support.waiting import eventually

SCRIPT = ROOT / "tests" / "jobs" / "group_calls.py"
_SYMBOLS = Symbols()


class GroupJob:
    def __init__(self, ranks):
        self.ranks = ranks
        assert [json.loads(rank.stdout.readline()) for rank in ranks] == ["ready"] * len(ranks)

    def run(self, expression, *numbers):
        """On those ranks, or on all, at once. Returns the last one's answer."""
        chosen = [self.ranks[number] for number in numbers] or self.ranks
        for rank in chosen:
            print(expression, file=rank.stdin, flush=True)
        return [json.loads(rank.stdout.readline()) for rank in chosen][-1]

    def new_group(self, name, *members):
        """Its members have connected, by one collective."""
        self.run(f"new_group({name!r}, {list(members)})")
        self.run(f"reduce({name!r}), settle()", *members)

    def entries(self, number, description):
        entries = self.run("dump()", number)["entries"]
        return [entry for entry in entries if entry["process_group"][1] == description]

    def reader(self, number, memory=Memory):
        pid = self.ranks[number].pid
        return Reader(memory(pid), _SYMBOLS.variables(procfs.mapped_files(pid)))


def read_group(reader, description):
    result = reader.read(follows_last=True)
    assert result.health.reason == ""
    return next((group for group in result.groups if group.description == description), None)


def wait_for_counts(reader, description, enqueued, completed):
    """Returns the group as it is read once more after that."""

    def has_them():
        group = read_group(reader, description)
        return group and (group.enqueued, group.completed) == (enqueued, completed)

    eventually(has_them, f"{description} to be at {enqueued} and {completed}", timeout=10)
    return read_group(reader, description)


def members_of(group):
    return [run.first + n * run.stride for run in group.members for n in range(run.count)]
