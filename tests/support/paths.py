import fcntl
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"
IMPORT_PATH = os.pathsep.join(str(ROOT / name) for name in ("rigs", "tests"))
# Where commands are: in a bundle of scripts/gpu-bundle, or else beside the interpreter.
_BUNDLE = os.environ.get("GPUSLEUTH_BUNDLE")
COMMANDS = Path(_BUNDLE, "bin") if _BUNDLE else Path(sys.executable).parent
GPUSLEUTH = COMMANDS / "gpusleuth"


def shared_data(name):
    """A public file that lies beside the checkout, and is never copied into it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is not there")
    return path


def skip_if_fast():
    """For whatever needs a server, a download or a compiler."""
    if os.environ.get("GPUSLEUTH_TEST_FAST"):
        pytest.skip("`make test` runs it", allow_module_level=True)


@contextmanager
def one_at_a_time(folder):
    """Keeps parallel test workers from filling the same folder of the cache."""
    skip_if_fast()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def shared_case(name):
    """An input that once gave a wrong result. It too lies beside the checkout."""
    path = ROOT.parent / "shared" / "cases" / name
    if not path.exists():
        pytest.skip(f"../shared/cases/{name} is not there")
    return path
