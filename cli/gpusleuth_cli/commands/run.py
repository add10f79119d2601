import logging
import os
import shutil
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from gpusleuth_cli.options import (
    Disable,
    Format,
    HostRoot,
    Html,
    MutedCauses,
    Out,
    Record,
    Sensitivity,
    switches,
)
from gpusleuth_cli.outputs import check_target
from gpusleuth_core.errors import BadInput, SleuthError, WriteFailed

log = logging.getLogger(__name__)

# Options after the command's name are the command's, with or without "--".
CONTEXT = {"allow_interspersed_args": False}
_INJECTION = "CUDA_INJECTION64_PATH"


def _kernel_variable() -> dict[bytes, bytes]:
    from gpusleuth_agent.collectors.gpu.kernels.mailbox import LIBRARY

    if os.environ.get(_INJECTION, "") not in ("", "none", str(LIBRARY)):
        raise BadInput(f"{_INJECTION} names another tool's library; unset it or drop --kernels.")
    if not LIBRARY.exists():
        raise SleuthError(f"{LIBRARY.name} was not built for this machine; drop --kernels.")
    return {_INJECTION.encode(): bytes(LIBRARY)}


def command(
    job: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The job's command line.")],
    out: Out = None,
    record: Record = None,
    html: Html = None,
    disable: Disable = None,
    host_root: HostRoot = Path("/"),
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Also record short windows of kernels, with CUPTI.")
    ] = False,
    output: Annotated[Format, typer.Option("--output", "-o", hidden=True)] = Format.TEXT,
    sensitivity: Sensitivity = "",
    muted_causes: MutedCauses = None,
) -> None:
    """Start a command and watch it and its descendants as one job.

    Its output, signals and exit status pass through. Findings, and a summary at the end, go to
    standard error.
    """
    if output is Format.JSON:
        raise BadInput("Standard output belongs to the job; use --out FILE for findings as JSON.")
    if not shutil.which(job[0]):
        raise BadInput(
            f"Cannot start {job[0]!r}: it is not on PATH, which sudo resets; give its path."
        )
    if html:
        check_target(html, [out, record])
    added = _kernel_variable() if kernels else {}
    from gpusleuth_agent.bpf.kernel import check_support
    from gpusleuth_cli.local.tuning import read_tuning

    tuning = read_tuning(sensitivity, muted_causes)
    check_support()
    from gpusleuth_cli.local.launching import Launcher

    launcher = Launcher()
    from gpusleuth_agent.discovery.targets import Descendants
    from gpusleuth_cli.local import watching
    from gpusleuth_cli.local.conclusion import print_summary, write_run_page
    from gpusleuth_cli.local.run_history import RunHistory
    from gpusleuth_cli.local.session import LocalSession
    from gpusleuth_cli.render.finding_text import announcer, terminal

    targets, stop = Descendants(watching.local_job(*job)), threading.Event()
    settings = watching.local_settings(switches(disable), host_root)
    with ExitStack() as starting:
        agent = starting.enter_context(watching.probing_agent(targets, settings))
        history, announce = RunHistory() if html else None, announcer(stderr=True)
        session = LocalSession(out, record, announce, tuning, history=history, is_live=True)
        starting.enter_context(session)
        launcher.start(job, added)
        resources = starting.pop_all()

    failed = threading.Event()

    def watch() -> None:
        try:
            with resources:
                targets.add(launcher.pid)
                for arrival in watching.arrivals(agent, stop):
                    session.receive(arrival)
                    targets.kernel_pids = session.kernel_pids()
                session.warn_if_blind()
                with suppress(OSError):  # Standard error is the job's to close.
                    print_summary(session, terminal(stderr=True))
                write_run_page(session, html)
        except (WriteFailed, BadInput) as error:
            log.error("%s", error)
            failed.set()
        except Exception as error:
            log.debug("Watching failed", exc_info=True)
            log.error("Watching failed (%r); the job goes on unwatched.", error)
            if out or record or html:
                failed.set()

    watcher = threading.Thread(target=watch, name="watch")
    watcher.start()
    status = launcher.wait()
    stop.set()
    watcher.join()
    raise typer.Exit(status or int(failed.is_set()))
