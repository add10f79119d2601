"""gpusleuth beside TraceML on the lab's always-slow CPU jobs: their verdicts, and their cost.

For verdicts, both tools watch the same run. TraceML gets the lines that it needs in the job, and
gpusleuth none. For cost, a well-tuned job runs bare and under each, in turns. Name a part
(verdicts, cost) to run only that.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from lab.orders import Orders
from lab.rig import ahead_of_others
from lab.waste.cases import CASES
from support.children import child
from support.command_line import TORCHRUN, written_findings
from support.paths import CACHE, GPUSLEUTH, ROOT
from support.waiting import eventually

TRACEML = CACHE / "traceml-0.5.0"
JOB = ROOT / "rigs/lab/waste/job.py"
FLAWS = "no-workers", "few-workers", "restarts", "stage", "uneven", "gc", "checkpoints", "tuned"
VERDICT_SECONDS, COST_STEPS, COST_ROUNDS = 35, 120, 3
MARGIN = 6  # Steps, so that both ranks have the order in time.


def install() -> None:
    if not TRACEML.exists():
        pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", TRACEML
        subprocess.run([*pip, "traceml-ai==0.5.0", "psutil"], check=True)


def steps_in(folder: Path) -> list[float]:
    """By the job's own clock."""
    log = folder / "steps0"
    rows = map(str.split, log.read_text().splitlines() if log.exists() else ())
    return [float(end) - float(start) for _, start, end in rows]


@contextmanager
def running(flaw: str, tools: set[str], folder: Path) -> Iterator[Orders]:
    """The job ends at the step that is ordered, and is waited for."""
    env = {"LAB_RUN": folder, "LAB_DISK": CACHE, "PYTHONPATH": f"{ROOT / 'tests'}:{TRACEML}"}
    arguments = "gloo", flaw, "0.5", "flawed"
    command = [*TORCHRUN, JOB, *arguments]
    if "TraceML" in tools:
        env["LAB_TRACEML"] = "1"
        options = "--mode", "summary", "--nproc-per-node", "2", "--logs-dir", folder
        command = [sys.executable, TRACEML / "bin/traceml", "run", JOB, *options]
        command += ["--args", *arguments]
    if "gpusleuth" in tools:
        command = [GPUSLEUTH, "run", "--out", folder / "findings", "--", *command]
    with (
        (printed := folder / "printed").open("w") as log,
        child(*command, env=env, cwd=folder, stdout=log, stderr=log) as process,
    ):
        yield Orders(folder / "orders0")
        assert not process.wait(120), printed.read_text()[-3000:]


def verdicts_on(flaw: str, folder: Path) -> dict[str, str | bool]:
    with running(flaw, {"gpusleuth", "TraceML"}, folder) as orders:
        eventually(lambda: steps_in(folder), "a step", timeout=120)
        time.sleep(VERDICT_SECONDS)
        orders["last_step"] = len(steps_in(folder)) + MARGIN
    ours = {f["metadata"]["name"]: f["status"] for f in written_findings(folder / "findings")}
    (report,) = folder.glob("*/final_summary.json")
    theirs, case = json.loads(report.read_text())["primary_diagnosis"], CASES[flaw]
    named = [(s["symptom"], s["cause"], case.words in s["summary"]) for s in ours.values()]
    return {
        "gpusleuth": " ".join(status["summary"] for status in ours.values()) or "No findings.",
        "isRight": named == [("Inefficiency", case.cause, True)] * bool(case.cause),
        "TraceML": f"{theirs['status']}: {theirs['summary']}",
    }


def verdicts() -> dict[str, dict[str, str | bool]]:
    results = {}
    for flaw in FLAWS:
        with tempfile.TemporaryDirectory() as name:
            results[flaw] = found = verdicts_on(flaw, Path(name))
        mark = "right" if found["isRight"] else "WRONG"
        print(f"{flaw}\n  gpusleuth ({mark}): {found['gpusleuth']}")
        print(f"  TraceML: {found['TraceML']}", flush=True)
    return results


def cost() -> dict[str, dict[str, float]]:
    runs: dict[str, list[tuple[float, float]]] = {"bare": [], "gpusleuth": [], "TraceML": []}
    for _ in range(COST_ROUNDS):
        for tool, results in runs.items():
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            with tempfile.TemporaryDirectory() as name:
                with running("tuned", {tool}, Path(name)) as orders:
                    orders["last_step"] = COST_STEPS
                steps = steps_in(Path(name))
            used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            results.append((median(steps), used))
    figures = {}
    for tool, results in runs.items():
        steps, used = zip(*results, strict=True)
        figures[tool] = {"stepSeconds": median(steps), "cpuSeconds": median(used)}
        spread = f"{min(steps) * 1000:.1f} to {max(steps) * 1000:.1f}"
        print(f"{tool:10} step {median(steps) * 1000:.1f} ms ({spread}); CPU {median(used):.1f} s")
    return figures


def main() -> None:
    install()
    parts = [part for part in (verdicts, cost) if part.__name__ in sys.argv or not sys.argv[1:]]
    (CACHE / "bench").mkdir(exist_ok=True)
    with ahead_of_others():
        figures = {part.__name__: part() for part in parts}
    (CACHE / "bench/always_slow.json").write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
