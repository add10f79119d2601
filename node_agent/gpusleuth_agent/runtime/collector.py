"""What a collector is. Each module that catalog.py finds exports one as COLLECTOR."""

from contextlib import ExitStack

from gpusleuth_agent.discovery.processes import Process
from gpusleuth_agent.runtime.health import Health
from gpusleuth_agent.runtime.node import Node
from gpusleuth_agent.runtime.window import Window


class Collector:
    """Measures one subject. Its module's name is its name and its switch.

    Every method runs on the agent's one loop, so none may block: slow work belongs on a thread, or
    in a child process if it can hang. An exception costs this collector's window and no more.
    """

    def __init__(self, node: Node, resources: ExitStack) -> None:
        """Raises Unavailable where the node lacks the subject.

        The agent closes `resources` when it stops, or at once if this raises.
        """

    def watch(self, process: Process) -> None:
        """A process became a candidate for a rank. `process.files` may still grow."""

    def forget(self, process: Process) -> None:
        """It ended or is no longer watched, and its last window has been collected."""

    def collect(self, window: Window) -> None:
        raise NotImplementedError

    def health(self) -> Health:
        return Health()

    def is_blind(self) -> bool:
        """Whether it is so degraded that it measures nothing."""
        return False

    def blindness_to(self, rank: Process) -> Health | None:
        """Why it measures nothing of this rank, though it may of other jobs' ranks."""
        return None

    def lost_events(self) -> int:
        """Events dropped in user space. Those that its BPF objects drop are added for it."""
        return 0

    def helper_cpu_seconds(self) -> float:
        """CPU time of its own threads and child processes, which the agent cannot time."""
        return 0.0
