"""Finds the collectors. Each is a member of one of the groups in gpusleuth_agent.collectors."""

from gpusleuth_core.plugins import names_in

_PACKAGE = "gpusleuth_agent.collectors"
_GROUPS = ("comms", "gpu", "host", "python", "torch")


def collector_modules() -> dict[str, str]:
    """By the collector's name, and in order of name, which is the order in which they run."""
    modules = {
        name: f"{_PACKAGE}.{group}.{name}"
        for group in _GROUPS
        for name in names_in(f"{_PACKAGE}.{group}")
    }
    return dict(sorted(modules.items()))
