"""The numbers that decide what is reported as a slowdown, each with its reason.

Times are in seconds. A ratio is of a step's time to its usual time. A sample covers half a second,
or one step if that is longer. Those of links' counters are in gpusleuth_core.columns.indicators,
because the node needs them too.
"""

from typing import NamedTuple

# What is reported


class Sensitivity(NamedTuple):
    """The smallest slowdowns that are reported. Hangs and hardware faults ignore all this."""

    ratio: float
    ratio_of_a_device: float  # Where a GPU or a link is named.
    seconds: float
    ratio_without_cause: float
    ratio_beyond_any_processor: float


SMALLEST_RATIO = 1.10  # A healthy job's pace wanders by less all the time.
SMALLEST_ON_GPUS = 1.07  # Their steps are steadier, and overlap hides much of a slow device.
SENSITIVITIES = {
    "low": Sensitivity(1.25, 1.25, 10, 2.0, 3.0),
    # A busy sibling thread or a shared cache can halve a processor's speed.
    "normal": Sensitivity(SMALLEST_RATIO, SMALLEST_ON_GPUS, 0, 1.25, 2.2),
    "high": Sensitivity(SMALLEST_RATIO, SMALLEST_ON_GPUS, 0, 1.15, 1.3),
}

# Learning

FIRST_FIT_SAMPLES, FIRST_FIT_SECONDS = 10, 7.0  # Enough for a mode, and past the first steps.
YOUTH_SAMPLES = 30  # Until then the past may itself be sick, so ranks are compared with peers too.
LEARNED_SAMPLES = 60  # Several turns of a short epoch, in a snapshot of a few kilobytes.
BASELINE_SAMPLES = 20  # A processor's speed wanders, so only the latest seconds are comparable.
SETTLING_SECONDS = 2.0  # A newer sample may yet turn out to be the start of an incident.
GUARD_SECONDS = 0.5  # Between a baseline and an onset: signals move before steps are slow.
LEARNING_SECONDS = 5.0  # Samples are learned in blocks, since renewing a baseline costs most.
NEW_NORMAL_SECONDS = 35.0  # A slowdown that has had every chance to be reported is learned.
BEST_KEPT_SECONDS = 3600.0  # Drift is measured from the best baseline of this long.
UNHEARD_SECONDS = 600.0  # An unheard rank keeps its last baseline while its agent is replaced.
PAUSE_RATIO = 1.5  # A slower sample is a pause, whose signals do not belong in a baseline.

# The mixture

MOST_MODES = 4  # Plain steps, and a few kinds of pause.
# No mode is narrower, in log step time and in shares of a step: less is never worth a finding.
NARROWEST_PACE, NARROWEST_PHASE = 0.03, 0.05
PAUSE_SPREAD = 0.25  # Of its height, which depends on how many plain steps share its sample.
MODE_REACH = 2.0  # Standard deviations, within which a sample is one of a known pause.
STAY_GROWTH = 2.0  # Times its longest stay, for which a mode excuses a pause: few have been seen.
REFIT_SAMPLES = 2400  # A fit costs as much as a thousand healthy samples.
EARLY_REFIT_SHARE = 0.25  # Of that interval, on an alarm: the job may have a new habit.

# The sequential test

# The false-alarm budget: a job that follows its model has at most one alarm in this many samples.
# An alarm costs a look at the ranks' signals, and is no finding until the alert criteria are met.
SAMPLES_PER_FALSE_ALARM = 30
FAINT_SHARE = 0.8  # Of slowdowns, that are expected to be barely visible: large ones show anyway.
HICCUP_SHARE = 0.48  # Of the evidence for an alarm, at most, from one sample: it takes three.
CEILING = 1.5  # Of a sum, in alarms: it outlasts one good sample, and falls soon after a recovery.
EDGE_SHARE = 1 / 3  # Of a slowdown's height, that a sample shows if it is partly inside it.
STEADY_SHARE, SPIKY_SHARE = 0.95, 0.1  # Of the samples, that each kind of slowdown makes slow.
SPIKE_RATIO = 1.2  # Lower ones cannot add up to the smallest slowdown.
SPIKE_SECONDS = 10.0  # Pauses that are further apart are checkpoints and the like.
DRIFT_RATIO, DRIFT_SECONDS = 1.15, 6.0  # The best baseline is a lucky one, so the bar is higher.
# Of a step, in a job with no past: the wait for one rank, and all ranks' wait for a CPU.
PEER_WAIT_SHARE, STARVED_SHARE = 0.1, 0.25

# Alert criteria

EVIDENCE_SECONDS = 3.0  # Enough for every signal to be read, and recent enough to be of now.
BURST_SECONDS = 1.4  # Neighbours come and go for a second on any machine.
LONG_STEP_SECONDS = 0.9  # With such steps, waiting for a second slow one takes too long.
STARK_BURST_SECONDS = 1.15  # The same at full height, where the samples show a burst's edges.
PLAIN_SHARE = 0.65  # Of the lost time, that a cause must explain to be reported so early.
PHASE_SECONDS = 2.4  # Loaders hiccup, so a cause that says where but not why needs longer.
UNPROVEN_SECONDS, UNPROVEN_SAMPLES = 4.0, 4  # Without a healthy past or a measured cause.
UNEXPLAINED_SECONDS = 30.0  # With no cause and no culprit, there is nothing to do but wait.
UNEXPLAINED_SPREADS = 3.0  # Of plain steps. With no cause to confirm it, an alarm is not enough.
ASLEEP_SHARE = 0.6  # Of the lost time: clearly more than a slower processor leaves unaccounted for.
WORK_EXPONENT = 0.6  # Part of a step is overhead, so work need not grow as much as the step did.
PASSING_SECONDS = 15.0  # Bursts of steal and refills of the page cache are over by then.
PAGING_FAULTS, PAGING_GROWTH = 50, 4  # Per second, and times as many as before: imports cause some.
GRAVE_PAGING_RATIO = 1.5  # Too costly to wait and see whether it passes.

# Incidents

REFRESH_SECONDS = 10.0  # Each update is a write to the API server.
REVISION_SECONDS = 3.0  # Another cause or culprit must hold for a whole window of evidence.
WORSE_RATIO = 1.3  # Times the reported ratio: news that does not wait for a refresh.
UNCHANGED_EXPONENT = 0.75  # Of the reported ratio: within the noise of one window.
RECOVERY_SECONDS, RECOVERY_SAMPLES = 3.0, 2  # A whole window of evidence without the trouble.
SPIKE_RECOVERY_SECONDS = 5.0  # The longest gap between spikes that open a finding.
MILD_RATIO = 1.35  # Such a slowdown slips in and out of sight.
# The third mild incident within the first of these stays open through gaps as long as the second.
FLAPPING_SECONDS, RELAPSE_SECONDS = 180.0, 60.0
OTHER_WORK_SECONDS = 5.0  # Of another kind of step, after which a slowdown is out of sight.
EVALUATION_SECONDS = 120.0  # But training comes back after an evaluation, as slow as it was.
HISTORY_SECONDS, HISTORY_STEPS = 20.0, 15  # The furthest back that any cause looks.
BASELINE_SECONDS, BASELINE_STEPS = 60.0, 4  # Of a baseline's signals: more would add little.
SAMPLING_GAP_SECONDS = 1.5  # Between the stretches in which a very fast job is measured.

# Locating

HOST_LEAD = 0.3  # Of the lost time, over a typical rank: ranks that slow alike differ by less.
CRITICAL_PATH = 0.8  # Of the longest own time. A rank with less has time to spare.
ODDS_AGAINST_CHANCE = 1000  # That no healthy rank of a job lies as far out.
LATE_SHARE = 0.6  # Of the lost time, spent not waiting: clearly more than half.
GPU_LEAD = 0.3  # Of the lost time, over the next GPU: those that wait differ by less.
LEAD_DEVIATIONS = 3.0  # Of a gauge's noise, by which that lead must stand.
LATE_DEVIATIONS = 2.0  # The same, for the late share.
FEWEST_ALIKE = 4  # Hosts, for their phases to say which GPU is late: each is noisy.
UNLIKE_PHASES = 0.1  # Of a step. Hosts that differ by more do other work.
PHASE_SHIFT = 0.15  # Of the lost time. Phases drift by less in health.
GAUGE_RESOLUTION = 0.006  # The least noise, since a reading is sent again once it moves by 2%.
KEPT_BUSY = 0.5  # Of the lost time. A GPU that was idle for less was not waiting for its host.
STARVED_GPU = 0.15  # Of the lost time, idle. A slow GPU is never less busy.
POWER_SAVED = 0.7  # By a GPU that only waits in a collective. It is an estimate.
LINK_TRAFFIC = 100_000  # Bytes per second. A port for storage or management is never silent.
LINK_SHARE = 0.02  # Of the busiest link's traffic, for the same reason.
TRAFFIC_FOLLOWING = 0.25  # Of the change in step time: a port may carry others' bytes too.
LATE_GROUP = 0.3  # Of the lost time, that even a group's last member must spend in it.

# Weighing causes, in shares of the lost time

CONVICTING_SHARE = 0.5  # No other cause can then account for more.
JOINT_SHARE = 0.65  # Of two faults on one rank, whose shares may overlap.
SMALLEST_SHARE = 0.2  # Less is within the noise of the accounts.
WHOLE_SHARE = 0.9  # The accounts are no more exact.
SURVIVING_SHARE = 1 / 3  # Of a cause's share, without any one sample: one stall is no spell.
GRAVE_FAULT = 0.2  # Of a usual step: twice the smallest slowdown, so worth a finding by itself.
FAINTER_LINK = 0.25  # Of the worst link's trouble. Its peers feel less than this of it.
WEAKEST_CORRELATION = 0.3  # With step times. A signal that was there all along has less.

# Causes. A rise is from the baseline, and a growth is times the baseline.

NEIGHBOUR_RISE = 0.06  # Of the time. Daemons take less from any rank.
NEIGHBOUR_PART_OF_DELAY = 0.3  # Below it, the job's own threads cause the queueing.
NEIGHBOUR_MENTION = 0.15  # Of the lost time: worth a mention, but too little to convict.
NEIGHBOUR_CROWDING = 0.15  # One this busy also pushes ranks that are not pinned onto each other.
STEAL_RATIO = 1.3  # No sensitivity reports a processor that is slower by less.
THROTTLING_RISE = 0.04  # Of the time: about half of the smallest slowdown.
IO_WAIT_RISE = 0.04  # Likewise.
GC_RISE = 0.04  # Likewise.
GC_PEER_SHARE = 0.25  # Of a rank's rise. Peers with as much collect in turns, and none is to blame.
SOFTIRQ_RISE = 0.06  # Of the time. The job's own traffic varies by less.
LOADER_GROWTH = 2.0  # A slower processor lengthens the loader's work too, but by less.
HANDOVER_SECONDS = 0.008  # Taking a batch that is ready costs less.
HANDOVER_SHARE = 0.05  # Of a step: the same, for large batches.
LOADER_PEER_SHARE = 0.25  # Of a rank's waits. Every loader is late at the start of an epoch.
RECLAIM_RISE = 0.004  # Of the time. Reclaim is brief, and the faults that follow cost the rest.
THRASHING_EVENTS = 50  # Per second. A job that only fills its page cache has fewer.
WORK_EXCESS = 1.08  # Less could not account for the smallest slowdown.
TELLING_PHASE = 0.1  # Of a step. Shorter ones are too noisy to tell the processor's speed.
GPU_NEIGHBOUR_RISE = 0.05  # Of a GPU's time. NVML's figures for a process are no finer.
CLOCK_DROP = 0.05  # A boost clock moves by a few steps in health.
HOST_PART = 0.5  # Of the lost time. With more, a late GPU may only have been fed late.
GPU_OR_LINK_CONFIDENCE = 55  # Percent, where a slow link would look the same.
SYNCS_RISE = 0.7  # Per step: one more in most steps.
SYNCS_GROWTH = 1.3  # One more among many changes little.
PCIE_REPLAYS = 10  # Per second. A healthy link has a few.
PCIE_TRAFFIC = 1e9  # Bytes per second. Less is a small part of any link.
RESEND_STRENGTH = 0.1  # Resends show at both ends, so they count for less than a port's errors.
TRAFFIC_GROWTH = 1.25  # A slowed job sends less, so this much more is another's.
