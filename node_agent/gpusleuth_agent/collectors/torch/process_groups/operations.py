"""Turns an entry's title and tensors into our own words, so that no text of the job's leaves."""

from typing import NamedTuple

from gpusleuth_agent.collectors.torch.process_groups.recorder import Details, Tensors
from gpusleuth_core.collectives import agreed_side, operation_in, peer_in, shape_of

# By c10::ScalarType.
_TYPES = {
    **dict(enumerate(("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double"))),
    **dict(enumerate(("ComplexHalf", "ComplexFloat", "ComplexDouble", "Bool"), 8)),
    15: "BFloat16",
    **dict(enumerate(("Float8_e5m2", "Float8_e4m3fn", "Float8_e5m2fnuz", "Float8_e4m3fnuz"), 23)),
}


class Operation(NamedTuple):
    name: str  # Empty for what is no work on a GPU, such as a split.
    peer: int | None  # Its rank within the group.
    shape: str


def operation_of(details: Details) -> Operation:
    name = operation_in(details.title)
    shape = _shape(getattr(details, side)) if (side := agreed_side(name)) else ""
    return Operation(name, peer_in(details.title), shape)


def _shape(tensors: Tensors) -> str:
    if not tensors.types:
        return ""
    return shape_of(tensors.sizes, _TYPES.get(tensors.types[0], f"type {tensors.types[0]}"))
