"""Brings a snapshot of an earlier version up to date, so that no other code knows its format."""

import math
from typing import Any

import msgspec

from gpusleuth_controller.diagnosis import thresholds
from gpusleuth_controller.diagnosis.slowdown.model import fit
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_controller.diagnosis.slowdown.slowdowns import Reference

STATE_VERSION = 2


class _Header(msgspec.Struct):
    version: int


def upgraded(snapshot: bytes) -> bytes:
    """Raises msgspec.DecodeError if it is damaged. One of an unknown version is left as it is."""
    if msgspec.msgpack.decode(snapshot, type=_Header).version != 1:
        return snapshot
    state = msgspec.msgpack.decode(snapshot)
    try:
        for cohort in state["cohorts"].values():
            for detector in cohort["detectors"].values():
                _upgrade_detector(detector)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise msgspec.DecodeError(f"it is not as version 1 wrote it ({error!r})") from error
    return msgspec.msgpack.encode({**state, "version": STATE_VERSION})


def _upgrade_detector(detector: dict[str, Any]) -> None:
    """Its modes had no weights, so the mixture is fitted anew to the samples that it kept."""
    learned = msgspec.convert(detector["learned"], list[Sample])
    detector["age"] = detector["fitted_at"] = len(learned)
    detector["learned"] = learned = learned[-thresholds.LEARNED_SAMPLES :]
    if detector["modes"] or detector.get("owes_fit"):
        is_on_gpus = detector.get("is_on_gpus", False)
        latest, best = Reference.of(learned, is_on_gpus), detector["best"]
        detector["model"] = fit(learned, is_on_gpus)
        detector["usual"] |= {"level": latest.level, "mean": latest.mean}
        # The best baseline's samples are gone. It is taken to have been like the latest but faster.
        scale = best["pace"] / latest.pace
        best |= {"level": latest.level + math.log(scale), "mean": latest.mean * scale}
