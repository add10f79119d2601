"""Diagnosis without a cluster, for `run`, `watch`, `replay` and `demo`."""

import io
import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from threadpoolctl import threadpool_limits

from gpusleuth_cli.local.run_history import RunHistory
from gpusleuth_cli.local.tuning import Tuning
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_core.appending import Appender
from gpusleuth_core.batches import Arrival, JobId
from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.errors import BadInput, WriteFailed
from gpusleuth_core.findings import Finding
from gpusleuth_core.recordings import Recorder
from gpusleuth_core.summaries import Summary

log = logging.getLogger(__name__)

_PATIENCE = 25.0
_NO_STEPS_YET = (
    "The job has shown %s in %d s. It may still be starting; until it steps, no slowdown can be"
    " found. `gpusleuth doctor --pid PID` says what is probed."
)


def refuse_same_file(out: Path | None, recording: Path | None) -> None:
    if out and recording and os.path.realpath(out) == os.path.realpath(recording):
        raise BadInput(f"{out} cannot hold both findings and a recording; give --out another name.")


def _open_out(path: Path) -> Appender:
    try:
        file = io.FileIO(path, "a+" if path.is_file() else "a")
        size = os.fstat(file.fileno()).st_size if file.readable() else 0
        ends_within_a_line = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from error
    appender = Appender(file)
    appender.write(b"\n" if ends_within_a_line else b"")
    return appender


class LocalSession:
    """Takes one job's arrivals, and keeps the latest state of each finding."""

    def __init__(
        self,
        out: Path | None = None,
        record: Path | None = None,
        on_change: Callable[[Finding, Finding | None], None] = lambda finding, earlier: None,
        tuning: Tuning | None = None,
        *,
        history: RunHistory | None = None,
        is_live: bool = False,
    ) -> None:
        refuse_same_file(out, record)
        self.history, self._awaits_steps, self._first_at = history, is_live, 0.0
        self.findings: dict[str, Finding] = {}
        self.diagnoser: Diagnoser | None = None
        self.has_seen_steps = self.has_learned = self.has_failed = False
        self._on_change, self._tuning = on_change, tuning or Tuning()
        self.print_failure, self._summarisers = "", Summarisers()
        with ExitStack() as files:
            self._out = files.enter_context(closing(_open_out(out))) if out else None
            self._recorder = Recorder(record) if record else None
            if self._recorder:
                files.callback(self._recorder.close)
            # The fits are tiny, and a pool of spinning threads would take the job's CPUs.
            files.enter_context(threadpool_limits(1))
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        """A write that failed did not stop the diagnosis, but it must not pass for success."""
        self._files.close()
        failures = [file.failure for file in (self._out, self._recorder) if file]
        if (failure := " ".join(filter(None, [*failures, self.print_failure]))) and not kind:
            raise WriteFailed(failure)

    def receive(self, arrival: Arrival) -> None:
        if self._recorder:
            self._recorder.add(arrival)
        if self._out:
            self._out.write()  # What a full disk held up.
        try:
            changed = self._diagnose(arrival)
        except Exception as error:  # One odd batch must not end the watch, or its recording.
            log.debug("Diagnosis failed", exc_info=True)
            if not self.has_failed:
                log.error("Diagnosis skipped a batch (%r); please report it.", error)
            changed, self.has_failed = [], True
        for finding in changed:
            earlier, self.findings[finding.name] = self.findings.get(finding.name), finding
            self._announce(finding, earlier)

    def _diagnose(self, arrival: Arrival) -> list[Finding]:
        if not arrival.HasField("batch"):
            return self.diagnoser.finish(arrival.at) if self.diagnoser else []
        if not self.diagnoser:
            self.diagnoser = Diagnoser(JobId.of(arrival.batch))
            self.diagnoser.tune(*self._tuning)
        changed = self.diagnoser.feed(self._summarisers.summarise(arrival.batch), arrival.at)
        self.has_seen_steps |= any(rank.steps for rank in arrival.batch.ranks)
        self.has_learned |= self.diagnoser.coverage().model_ready
        if self.history:
            self.history.add(self.diagnoser.ranks_on(arrival.batch.node), arrival.at)
        self._warn_of_no_steps(arrival)
        return changed

    def _warn_of_no_steps(self, arrival: Arrival) -> None:
        self._first_at = self._first_at or arrival.at
        is_due = self._awaits_steps and arrival.at - self._first_at >= _PATIENCE
        if is_due and not self.has_seen_steps:
            what = "no step" if arrival.batch.ranks else "no process that computes"
            log.warning(_NO_STEPS_YET, what, _PATIENCE)
        self._awaits_steps &= not is_due

    @property
    def job_name(self) -> str:
        return self.diagnoser.job.name if self.diagnoser else "the job"

    def summary(self) -> Summary:
        return self.diagnoser.summary() if self.diagnoser else Summary()

    def kernel_pids(self) -> list[int]:
        """The ranks of which a kernel window is wanted now."""
        requests = self.diagnoser.kernel_requests() if self.diagnoser else {}
        return [pid for pids in requests.values() for pid in pids]

    @property
    def blindness(self) -> str:
        """No findings must not pass for health where nothing could have been found."""
        if not self.has_seen_steps:
            return (
                "No PyTorch steps were seen, nor any other, so no slowdown could have been found."
            )
        if not (self.has_learned or self.findings):
            return "Too few steps were seen to learn the job's pace."
        return ""

    def warn_if_blind(self) -> None:
        if self.blindness:
            log.warning(self.blindness)

    def _announce(self, finding: Finding, earlier: Finding | None) -> None:
        if self._out:
            self._out.write(f"{json.dumps(finding.resource())}\n".encode())
        try:
            self._on_change(finding, earlier)
        except OSError as error:
            self.print_failure = f"A finding could not be printed ({error.strerror})."
