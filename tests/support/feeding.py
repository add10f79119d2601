from collections import defaultdict
from statistics import fmean
from weakref import WeakKeyDictionary

from gpusleuth_core.columns.summariser import Summarisers
from gpusleuth_core.columns.unsent import UNSENT
from gpusleuth_core.signals import scheduler, steps

_AGENTS = WeakKeyDictionary()


def feed(diagnoser, window, at):
    """As its agent would have summarised it."""
    agents = _AGENTS.setdefault(diagnoser, Summarisers())
    return diagnoser.feed(agents.summarise(window), at)


def numbers_of(rank):
    """What must outlast the way into columns and back."""
    place, numbers = rank.measurements, defaultdict(float)
    for each in place.readings:
        if each.signal not in UNSENT and each.signal != scheduler.CPU_TAKEN.name:
            subject = each.subject * (each.signal != steps.OPERATOR_CALLS.name)
            numbers[each.signal, subject, each.estimated] += each.value
    for each in place.series:
        if each.signal not in UNSENT:
            numbers[each.signal, each.subject] += fmean(each.values)
    for number, step in enumerate(rank.steps):
        for field, value in step.ListFields():
            numbers[number, field.name] = value
    return numbers
