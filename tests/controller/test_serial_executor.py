"""How many threads work through the jobs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpusleuth_controller.worker.serial_executor import HELD_UP_SECONDS, SerialExecutor

PATIENCE = 30


class Pool(ThreadPoolExecutor):
    def __init__(self):
        super().__init__(4)
        self.shifts = []

    def submit(self, *call):
        self.shifts.append(super().submit(*call))
        return self.shifts[-1]


class Task:
    """It runs until it is let go."""

    def __init__(self, line):
        self.started, self.may_end = threading.Event(), threading.Event()
        line.add(self, self._run)

    def _run(self):
        self.started.set()
        assert self.may_end.wait(PATIENCE)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def pool():
    with Pool() as pool:
        yield pool


def test_a_long_line_that_keeps_moving_gets_one_thread(pool):
    line = SerialExecutor(pool, clock := Clock())
    tasks = [Task(line) for _ in range(20)]
    line.urge()
    for task in tasks:
        assert task.started.wait(PATIENCE)
        clock.now += HELD_UP_SECONDS / 2
        line.urge()
        task.may_end.set()
    assert len(pool.shifts) == 1


def test_a_task_that_takes_long_is_passed_and_its_thread_takes_no_other(pool):
    line = SerialExecutor(pool, clock := Clock())
    slow, second, third = (Task(line) for _ in range(3))
    line.urge()
    assert slow.started.wait(PATIENCE)

    clock.now += HELD_UP_SECONDS
    line.urge()
    assert second.started.wait(PATIENCE)
    slow.may_end.set()
    pool.shifts[0].result(PATIENCE)
    assert not third.started.is_set()

    second.may_end.set()
    third.may_end.set()
    pool.shifts[1].result(PATIENCE)
    assert list(line.finished()) == [(slow, None), (second, None), (third, None)]


def test_a_line_that_had_emptied_starts_at_once_and_outlasts_an_error(pool):
    line = SerialExecutor(pool, Clock())
    line.add("failing", lambda: 1 / 0)
    line.urge()
    pool.shifts[0].result(PATIENCE)
    line.add("later", lambda: "done")
    line.urge()
    pool.shifts[1].result(PATIENCE)
    outcomes = dict(line.finished())
    assert outcomes["later"] == "done"
    assert isinstance(outcomes["failing"], ZeroDivisionError)
