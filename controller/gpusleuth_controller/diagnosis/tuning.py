"""Hides the findings whose cause a job's owner has muted."""

from collections.abc import Collection, Iterable

import msgspec

from gpusleuth_core.findings import Cause, Ending, Finding, Outcome, Phase, timestamp

_MUTED = Ending(Outcome.COVERAGE_LOST, "The job has muted this cause.")


class Muting(msgspec.Struct):
    """A muted incident is followed like any other, so that it is not learned as normal."""

    hidden: set[str] = set()

    def sift(
        self, changed: Iterable[Finding], muted: Collection[Cause], now: float
    ) -> list[Finding]:
        """What to publish. One that was shown before it was muted is shown to resolve."""
        shown = []
        for finding in changed:
            status, was_hidden = finding.status, finding.name in self.hidden
            if status.phase is Phase.RESOLVED or status.cause not in muted:
                self.hidden.discard(finding.name)
                shown += [finding] * (status.phase is Phase.ACTIVE or not was_hidden)
            elif not was_hidden:
                self.hidden.add(finding.name)
                shown += [finding.resolved(now, _MUTED)] * (status.detected_at != timestamp(now))
        return shown

    def outdated(self, active: Iterable[Finding], muted: Collection[Cause]) -> list[Finding]:
        return [f for f in active if (f.status.cause in muted) != (f.name in self.hidden)]
