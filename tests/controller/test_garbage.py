"""What an ended job leaves in a controller's memory."""

import ctypes
import gc
import mmap
from functools import partial

from gpusleuth_controller import garbage
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.history.ranks import RankHistory
from support.feeding import feed
from support.services import running
from support.simulated_job import JOB, SimulatedJob
from support.waiting import eventually


def trails():
    return sum(type(each) is RankHistory for each in gc.get_objects())


def test_an_ended_jobs_ranks_are_freed_although_nothing_else_prompts_a_collection():
    gc.collect()
    before, job, diagnoser = trails(), SimulatedJob(), Diagnoser(JOB)
    gc.disable()
    try:
        for neighbour in (0, 0.5):
            job.ranks[1].neighbour = neighbour
            for batch, at in job.arrivals(15):
                feed(diagnoser, batch, at)
        assert diagnoser.findings
        del diagnoser
        with running(partial(garbage.keep_collecting, seconds=0.1)):
            eventually(lambda: trails() <= before, "the ranks to be freed", every=0.2)
    finally:
        gc.enable()


def is_resident(address):
    page, state = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_ubyte()
    failed = ctypes.CDLL(None).mincore(page, ctypes.c_size_t(1), ctypes.byref(state))
    return not failed and bool(state.value & 1)


def test_free_pages_between_used_ones_go_back_to_the_kernel():
    size = 16 * mmap.PAGESIZE
    blocks = [ctypes.create_string_buffer(b"x" * size) for _ in range(400)]
    holes = [ctypes.addressof(block) + size // 2 for block in blocks[::2]]
    del blocks[::2]
    assert sum(map(is_resident, holes)) > len(holes) * 0.9
    with running(partial(garbage.keep_collecting, seconds=0.1)):
        eventually(lambda: sum(map(is_resident, holes)) < len(holes) * 0.1, "the pages to go")
