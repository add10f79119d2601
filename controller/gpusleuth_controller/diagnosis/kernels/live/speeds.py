"""Says of a slow GPU whether all its kernels are slower than a peer's, or only some.

All of them points at the device: its clocks, or a neighbour. Only some points at one of its units,
or at other data. Kernels are compared by name and launch, and by their median times, and no
communication kernel is: those are longest on the ranks that wait.
"""

from collections.abc import Collection, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from gpusleuth_controller.diagnosis.hypotheses import name_of
from gpusleuth_controller.diagnosis.kernels.live.windows import KernelTime, Records
from gpusleuth_controller.diagnosis.kernels.wording import short
from gpusleuth_core.findings import Cause, Evidence, Finding, timestamp

_SLOWER = 1.04  # Healthy GPUs differ by up to 3%.
_NEARLY_ALL = 0.9  # Of the time that is compared.
_LEAST_IN_COMMON = 0.5  # Of the suspect's time in kernels.
_NAMED = 2


class Comparison(msgspec.Struct):
    suspect: str
    peer: str
    peer_name: str = ""
    times: dict[str, dict[int, KernelTime]] = {}  # By rank, until both have come.
    sentence: str = ""
    evidence: list[Evidence] = []

    def conclude(self) -> None:
        own, theirs = self.times.pop(self.suspect), self.times.pop(self.peer)
        pairs = [(own[key], theirs[key]) for key in own if key in theirs]
        compared = sum(mine.total for mine, _ in pairs)
        start = f"Kernel windows, against {self.peer_name}:"
        if not pairs or compared < _LEAST_IN_COMMON * sum(each.total for each in own.values()):
            self.sentence = f"{start} the two run different kernels, which cannot be compared."
            return
        ratios = [(mine, _ratio(mine, peer)) for mine, peer in pairs]
        slower = [(mine, ratio) for mine, ratio in ratios if ratio >= _SLOWER]
        spent = sum(mine.total for mine, _ in slower)
        self.evidence = [
            Evidence(signal="slower_kernels", observed=round(spent / compared, 3), unit="share")
        ]
        if not slower:
            self.sentence = f"{start} no kernel is slower, so the time goes elsewhere."
            return
        by = f"by {spent / sum(mine.total / ratio for mine, ratio in slower) - 1:.0%}"
        if spent >= _NEARLY_ALL * compared:
            self.sentence = f"{start} all kernels are slower, {by} (measured)."
            return
        slower.sort(key=lambda pair: -pair[0].total * (1 - 1 / pair[1]))
        names = " and ".join([*dict.fromkeys(mine.name for mine, _ in slower)][:_NAMED])
        self.sentence = (
            f"{start} only some kernels are slower, {by} (measured). They take"
            f" {spent / compared:.0%} of its time, and {names} lost the most."
        )


def _ratio(mine: KernelTime, peer: KernelTime) -> float:
    """A peer's kernels are slowed by its own waiting collectives, so those run alone count."""
    return mine.alone / peer.alone if mine.alone and peer.alone else mine.usual / peer.usual


class KernelSpeeds(msgspec.Struct):
    comparisons: dict[str, Comparison] = {}  # By the finding's name.

    def follow(self, slowdowns: Sequence[Finding], alike: Sequence[Collection[str]]) -> None:
        """`alike` holds groups of the ranks that give windows, the likest first."""
        known, self.comparisons = self.comparisons, {}
        for finding in slowdowns:
            status = finding.status
            suspect = f"{status.culprit.node}/{status.culprit.pid}"
            peers = (key for group in alike if suspect in group for key in group if key != suspect)
            kept = known.get(finding.name)
            if status.cause is not Cause.GPU_SLOW:
                continue
            if kept and kept.suspect == suspect and (kept.sentence or kept.peer in alike[-1]):
                self.comparisons[finding.name] = kept
            elif peer := next(peers, None):
                self.comparisons[finding.name] = Comparison(suspect, peer)

    def wanted(self) -> Iterator[str]:
        for each in self.comparisons.values():
            if not each.sentence:
                yield from (key for key in (each.suspect, each.peer) if key not in each.times)

    def look(
        self, rank: RankHistory, records: Records, start: float, slowdowns: Sequence[Finding]
    ) -> Iterator[Finding]:
        """Yields the findings about which this window has settled it."""
        key = f"{rank.node}/{rank.pid}"
        for finding in slowdowns:
            each = self.comparisons.get(finding.name)
            if not each or each.sentence or key not in (each.suspect, each.peer):
                continue
            if timestamp(start) <= (finding.status.started_at or ""):
                continue
            each.times[key] = {
                kind: time._replace(name=short(time.name))
                for kind, time in records.kernel_times().items()
            }
            if key == each.peer:
                each.peer_name = f"{name_of(rank.culprit)} on {rank.node}"
            if len(each.times) == 2:
                each.conclude()
                yield finding

    def told(self, finding: Finding) -> Finding:
        each, status = self.comparisons.get(finding.name), finding.status
        if not (each and each.sentence and status.cause is Cause.GPU_SLOW):
            return finding
        if each.suspect != f"{status.culprit.node}/{status.culprit.pid}":
            return finding
        chain, evidence = [*status.chain, each.sentence], [*status.evidence, *each.evidence]
        return replace(finding, status=replace(status, chain=chain, evidence=evidence))
