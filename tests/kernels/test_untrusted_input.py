"""A job may write anything in its mailbox, and an agent may send any window."""

import fcntl
import json
import os
import struct
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpusleuth_agent.collectors.gpu.kernels import mailbox
from gpusleuth_agent.collectors.gpu.kernels.mailbox import Trouble
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.kernels.live.windows import is_sound
from gpusleuth_core.batches import KernelWindow
from support.kernel_steps import kernel_window, statuses_of
from support.simulated_job import JOB

SHAPES, RECORDS = 424, 424 + 4096 * 56
ORIGIN_COUNTS = RECORDS + 65536 * 20 + (256 << 10) + 4
ORIGIN_NUMBERS, FIRST_ORIGIN = ORIGIN_COUNTS + 8, ORIGIN_COUNTS + 8 + 2 * 65536
WORDS = st.sampled_from([0, 1, 2, 3, 4, 5, 400, 401, 4096, 65536, 2**31 - 1, 2**31, 2**32 - 1])
HEALTHY, FAULTY = kernel_window(), kernel_window(sync=20_000, rival=20_000, helper=20_000)


@contextmanager
def own_mailbox(seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW):
    """With one kernel, named by a byte that is not text."""
    with open(os.memfd_create(mailbox.NAME, os.MFD_ALLOW_SEALING), "rb") as file:
        os.ftruncate(file.fileno(), mailbox.SIZE)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)

        def write(at, *numbers):
            os.pwrite(file.fileno(), struct.pack(f"{len(numbers)}I", *numbers), at)
            return mailbox.answer(f"/proc/self/fd/{file.fileno()}", 1)

        write(8, 1, 0, 1, 1, 1)
        write(SHAPES, KernelWindow.KERNEL, 0, 0, 1)
        yield write


class TestADamagedMailbox:
    @pytest.mark.parametrize(
        ("at", "value"),
        [
            *((count, 1 << 30) for count in (16, 20, 24)),
            (SHAPES, 77),
            (SHAPES + 8, 5),
            (SHAPES + 12, 1 << 31),
            (RECORDS, 1),
            (ORIGIN_COUNTS, 1 << 30),
            (RECORDS + 12, 1 << 31),
        ],
    )
    def test_is_refused(self, at, value):
        with own_mailbox() as write:
            assert write(0, 0).names == ["?"]
            assert write(at, value) is Trouble.UNREADABLE

    @pytest.mark.parametrize(
        ("at", "value"), [(ORIGIN_NUMBERS, 2), (FIRST_ORIGIN + 64, 1), (ORIGIN_COUNTS + 4, 1 << 30)]
    )
    def test_is_refused_for_an_origin_out_of_range(self, at, value):
        with own_mailbox() as write:
            write(ORIGIN_COUNTS, 1)
            assert write(FIRST_ORIGIN, 0x1B).origins[0].operator == "aten::?"
            assert write(at, value) is Trouble.UNREADABLE

    def test_is_refused_if_it_could_shrink(self):
        with own_mailbox(seals=0) as write:
            assert write(0, 0) is Trouble.UNREADABLE

    PLACES = (*range(8, 64, 4), *range(SHAPES, SHAPES + 56, 4), *range(RECORDS, RECORDS + 40, 4))

    @given(st.lists(st.tuples(st.sampled_from(PLACES), WORDS), min_size=1, max_size=6))
    def test_gives_a_bounded_window_of_text_or_a_reason(self, damage):
        with own_mailbox() as write:
            *_, answer = (write(at, word) for at, word in damage)
        if isinstance(answer, KernelWindow):
            assert answer.ByteSize() < 3 << 20
            assert all(name.isascii() and name.isprintable() for name in answer.names)
            assert all(shape < len(answer.shapes) for shape in answer.shape)
        else:
            assert answer is None or isinstance(answer, Trouble)


@st.composite
def damaged(draw, sound):
    window = KernelWindow.FromString(sound.SerializeToString())
    for _ in range(draw(st.integers(1, 4))):
        word, shape = draw(WORDS), window.shapes[draw(st.integers(0, len(window.shapes) - 1))]
        field = draw(st.sampled_from(DAMAGES))
        if field in ("grid", "block"):
            getattr(shape, field)[:] = [word] * draw(st.sampled_from([0, 1, 3, 100]))
        elif field == "devices":
            limits = "multiprocessors", "threads", "registers", "shared_bytes", "major"
            window.devices.add(**{limit: draw(WORDS) for limit in limits})
        elif field in SHAPE_FIELDS:
            setattr(shape, field, word % 2**31 if field == "kind" else word)
        else:
            column, stride = getattr(window, field), draw(st.sampled_from([1, 7, 1000]))
            for at in range(draw(st.integers(0, len(column) - 1)), len(column), stride):
                column[at] = word - 2**31 if field.endswith("_step") and word > 5 else word
    return window


SHAPE_FIELDS = ("kind", "name", "device", "registers", "shared_bytes", "bytes")
COLUMNS = ("shape", "lane", "correlation_step", "start_step", "duration")
DAMAGES = ("grid", "block", "devices", *SHAPE_FIELDS, *COLUMNS)


class TestADamagedWindow:
    @given(damaged(FAULTY))
    def test_never_stops_the_diagnosis(self, window):
        for status in statuses_of(HEALTHY, window, window):
            assert 0 <= status.impact.slowdown_percent < 2**31
            json.dumps([item.observed for item in status.evidence], allow_nan=False)

    @given(damaged(HEALTHY))
    def test_is_safe_as_a_baseline(self, window):
        diagnoser = Diagnoser(JOB)
        statuses_of(window, FAULTY, FAULTY, diagnoser=diagnoser)
        assert Diagnoser.restore(JOB, diagnoser.snapshot()).findings == diagnoser.findings

    @pytest.mark.parametrize(
        "swell",
        [
            lambda window: window.names.append("x" * (1 << 20)),
            lambda window: window.names.extend([""] * 5000),
            lambda window: window.shapes.extend([window.shapes[0]] * 5000),
            lambda window: window.shapes[0].grid.extend([9] * 1000),
            lambda window: window.devices.extend([KernelWindow.Device()] * 100),
            lambda window: window.origin.append(0),
            lambda window: window.origin.extend([1] * len(window.shape)),
            lambda window: window.origins.extend([KernelWindow.Origin()] * 5000),
        ],
    )
    def test_larger_than_the_library_makes_is_not_read(self, swell):
        window = kernel_window()
        assert is_sound(window)
        swell(window)
        assert not is_sound(window)
