"""What an ended job leaves in a controller's memory."""

import gc
from functools import partial

from gpusleuth_controller import garbage
from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.trails import Trail
from support.services import running
from support.simulated_job import JOB, SimulatedJob
from support.waiting import eventually


def trails():
    return sum(type(each) is Trail for each in gc.get_objects())


def test_an_ended_jobs_ranks_are_freed_although_nothing_else_prompts_a_collection():
    gc.collect()
    before, job, diagnoser = trails(), SimulatedJob(), Diagnoser(JOB)
    gc.disable()
    try:
        for neighbour in (0, 0.5):
            job.ranks[1].neighbour = neighbour
            for batch, at in job.arrivals(15):
                diagnoser.feed(batch, at)
        assert diagnoser.findings
        del diagnoser
        with running(partial(garbage.keep_collecting, seconds=0.1)):
            eventually(lambda: trails() <= before, "the ranks to be freed", every=0.2)
    finally:
        gc.enable()
