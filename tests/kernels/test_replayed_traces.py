"""Real traces, played by the stand-in for CUPTI through the real library and diagnosis."""

import random

import pytest

from support.cupti import COPY, KERNEL, RUNTIME, injected_job, line, trace_lines, write_script
from support.kernel_steps import statuses_of
from support.kernel_windows import observe_kernels
from support.paths import shared_data
from support.planting import FAULTS, Planter, load

RESNET, STARVED, DDP = "v100-resnet50-workers4", "v100-resnet50-workers0", "a100-ddp-rank3"


def document(trace):
    return load(shared_data(f"traces/{trace}.json.gz"))


def planted(healthy, fault, seed, folder):
    """A fault of 10% to 30% of a step, at one random place in every step."""
    planter, draw = healthy.copy(), random.Random(seed)
    place, variant = draw.randrange(min(map(len, planter.steps))), draw.randrange(2)
    delay = round(planter.step_time * draw.uniform(0.1, 0.3))
    truths = [planter.plant(fault, step[place], delay, "launch", variant) for step in planter.steps]
    return write_script(folder / fault, trace_lines(planter.document())), truths[0]


def is_right(found, truth):
    return [(s.cause, truth.blocker in s.summary) for s in found] == [(truth.cause, True)]


@pytest.fixture
def job():
    with injected_job() as job:
        yield job


def test_the_agent_carries_a_planted_fault_to_a_finding_that_resolves(job, tmp_path):
    healthy = write_script(tmp_path / "healthy", trace_lines(trace := document(RESNET)))
    faulty, truth = planted(Planter(trace), "rival", 0, tmp_path)
    job.play(healthy)
    with observe_kernels(job.pid, window=0) as seen:
        seen.wait_windows(1)
        job.play(faulty)
        status = seen.wait_status("Active")
        assert is_right([status], truth) and status.culprit.pid == job.pid
        assert any("occupancy" in link for link in status.chain)
        job.play(healthy)
        seen.wait_status("Resolved")
    assert len(seen.changes) == 2


def test_a_starved_loader_is_not_taken_for_a_blocked_kernel(job, tmp_path):
    fed, starved = (
        job.window(write_script(tmp_path / trace, trace_lines(document(trace))))
        for trace in (RESNET, STARVED)
    )
    assert statuses_of(fed, fed, starved, starved, starved, fed, fed) == []


def wrong_trials(job, trace, seeds, folder):
    healthy = job.window(write_script(folder / "healthy", trace_lines(trace := document(trace))))
    planter, wrong = Planter(trace), []
    for seed in seeds:
        script, truth = planted(planter, FAULTS[seed % len(FAULTS)], seed, folder)
        faulty = job.window(script)
        if not is_right(found := statuses_of(healthy, faulty, faulty), truth):
            wrong.append((seed, truth, [status.summary for status in found]))
    return wrong


def test_a_window_guesses_the_operator_of_a_blocking_read(job, tmp_path):
    def window(pause):
        lines, now = [], 0
        for number in range(0, 480, 10):
            if pause and number % 80 == 40:
                lines.append(line(RUNTIME, "cudaMemcpyAsync_v3020", now, 5, 1, number + 1))
                lines.append(line(COPY, "-", now + 2, 2, 7, number + 1, 4, 2, 3, 1))
                lines.append(
                    line(RUNTIME, "cudaStreamSynchronize_v3020", now + 6, 2, 1, number + 2)
                )
                now += pause
            lines.append(line(RUNTIME, "cudaLaunchKernel_v7000", now, 5, 1, number + 3))
            lines.append(line(KERNEL, f"layer_{number % 80}", now + 6, 990, 7, number + 3))
            now += 1000
        return job.window(write_script(tmp_path / "script", lines))

    [found] = statuses_of(window(0), window(2000), window(2000))
    assert "cudaStreamSynchronize (probably from aten::item or aten::to)" in found.summary


def test_a_planted_synchronisation_is_named(job, tmp_path):
    assert wrong_trials(job, DDP, [0], tmp_path) == []


@pytest.mark.long
@pytest.mark.parametrize("trace", [RESNET, STARVED, DDP])
def test_nine_in_ten_planted_faults_are_named_and_none_wrongly(job, trace, tmp_path):
    wrong = wrong_trials(job, trace, range(100, 121), tmp_path)
    print(f"{trace}: {21 - len(wrong)} of 21", *wrong, sep="\n")
    assert len(wrong) <= 2 and not any(found for _, _, found in wrong)
