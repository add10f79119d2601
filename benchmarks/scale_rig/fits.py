"""How long other jobs' batches wait while one job does nothing but fit its model."""

import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from threadpoolctl import threadpool_limits

from gpusleuth_controller.diagnosis.diagnoser import Diagnoser
from gpusleuth_controller.diagnosis.slowdown.model import fit
from gpusleuth_controller.diagnosis.slowdown.samples import Sample
from gpusleuth_controller.diagnosis.thresholds import LEARNED_SAMPLES
from gpusleuth_controller.store.keys import JOBS, JobKeys, encode_job
from gpusleuth_controller.store.reads import Store
from gpusleuth_controller.worker.job_loop import Pace
from gpusleuth_controller.worker.replica import Worker
from scale_rig.footage import footage
from scale_rig.jobs import batches_of, small_jobs
from support.servers import RedisServer
from support.services import running

JOB_COUNT = 50
_WARM_UP, _SPELL, _SPELLS = 3.0, 2.0, 8


def _samples():
    """As many as a model keeps."""
    dice = random.Random(0)
    paces = [0.1 * dice.lognormvariate(0, 0.1) for _ in range(LEARNED_SAMPLES)]
    make_ups = (tuple(dice.gauss(0.2, 0.05) for _ in range(5)) for _ in paces)
    return [Sample(n, n + 1, p, p, next(make_ups), 0) for n, p in enumerate(paces)]


def waits_beside_fits():
    """The others' waits without and with fits, in spells that take turns, and the fits' times."""
    seconds = _WARM_UP + _SPELL * _SPELLS
    jobs, samples, feed = (
        small_jobs("fits", JOB_COUNT, seconds, seconds, footage().faults),
        _samples(),
        Diagnoser.feed,
    )
    batches = [
        (at, n.job.id, batch.SerializeToString()) for at, n, batch in batches_of(jobs, seconds)
    ]
    waits, fits, start = ([], []), [], time.time()

    def spell(at):
        return (at - start - _WARM_UP) // _SPELL

    def timed_feed(diagnoser, batch, now, data):
        changed = feed(diagnoser, batch, now, data)
        if batch.job.name == jobs[0].id.name:
            while (number := spell(began := time.time())) % 2 and 0 < number < _SPELLS:
                fit(samples, is_on_gpus=False)
                fits.append(time.time() - began)
        elif 0 <= spell(now) < _SPELLS:
            waits[int(spell(now) % 2)].append(time.time() - now)
        return changed

    with (
        TemporaryDirectory() as folder,
        RedisServer(Path(folder)) as redis,
        threadpool_limits(1),
        patch.object(Diagnoser, "feed", timed_feed),
        running(Worker(Store(redis.client), lambda job: True, lambda lease: None, Pace()).run),
    ):
        redis.client.sadd(JOBS, *(encode_job(job.id) for job in jobs))
        start = time.time()
        for at, job, data in batches:
            time.sleep(max(start + at - time.time(), 0))
            redis.client.xadd(JobKeys.of(job).batches, {"batch": data})
    return sorted(waits[0]), sorted(waits[1]), fits
