"""Puts the library's origins into words. Only an operator and two frames of each leave the node."""

import re
import struct

from gpusleuth_core.batches import KernelWindow
from gpusleuth_core.stacks import Frame, own_frame

ORIGIN, FRAME = struct.Struct("64s32H"), struct.Struct("64s188sI")
_NOT_TEXT = re.compile(rb"[^ -~]")
# PyTorch's symbols join an operator's name to its overload's, as in `add_Tensor`.
_OVERLOAD = re.compile(
    r"(?<=.)_(?:[A-Z]\w*|(?:dim|dtype|self|names|generator|start|input|low)(?:_\w+)?"
    r"|int|device|other|out|correction|vec|stable|default|from|like_\w+)$"
)
_IN_PYTORCH = re.compile(r"/torch/|^<")


def _text(padded: bytes) -> str:
    return _NOT_TEXT.sub(b"?", padded.partition(b"\0")[0]).decode()


def _frame(function: bytes, padded_path: bytes, line: int) -> Frame:
    path = _text(padded_path)
    folder, _, within = path.rpartition("-packages/")
    return Frame(_text(function), path, line, within if folder else path.rpartition("/")[2])


def operator_name(symbol: str) -> str:
    return f"aten::{_OVERLOAD.sub('', symbol)}" if symbol else ""


def line_of(frames: list[Frame]) -> str:
    """The job's own line, and after it that of an installed model or trainer that it called."""
    if not (own := own_frame(frames)):
        return ""
    inner = own_frame([next((f for f in frames if not _IN_PYTORCH.search(f.path)), own)])
    return f"{own} → {inner}" if inner and inner != own else str(own)


def add_origins(window: KernelWindow, numbers: bytes, origins: bytes, frames: bytes) -> None:
    """Raises ValueError for a number that is out of range."""
    known = [_frame(*fields) for fields in FRAME.iter_unpack(frames)]
    distinct: dict[tuple[str, str], int] = {("", ""): 0}
    renumbered = [0]
    try:
        for symbol, *places in ORIGIN.iter_unpack(origins):
            words = operator_name(_text(symbol)), line_of([known[at - 1] for at in places if at])
            renumbered.append(distinct.setdefault(words, len(distinct)))
        window.origin.extend([renumbered[number] for number in memoryview(numbers).cast("H")])
    except IndexError:
        raise ValueError("an origin is out of range") from None
    for operator, line in list(distinct)[1:]:
        window.origins.add(operator=operator, line=line)
