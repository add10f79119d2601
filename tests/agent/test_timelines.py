from hypothesis import given
from hypothesis import strategies as st

from gpusleuth_agent.bpf.timeline import SLOTS, Timeline, TimelineReader
from gpusleuth_core.batches import TICK_NS

additions = st.lists(st.tuples(st.integers(0, 70), st.integers(1, TICK_NS)), max_size=4)


@given(start=st.integers(0, 3 * SLOTS), windows=st.lists(additions, min_size=12, max_size=25))
def test_each_amount_is_read_once_in_its_own_tick_however_the_slots_wrap(start, windows):
    timeline, reader = Timeline(), TimelineReader(start * TICK_NS)
    added = [0] * (start + 50 * len(windows) + 71)
    for first, amounts in zip(range(start, len(added), 50), windows, strict=False):
        for offset, amount in amounts:  # Some fall after the window's end, as the agent is late.
            timeline[(first + offset) % SLOTS] += amount
            added[first + offset] += amount
        read = reader.read(timeline, (first + 50) * TICK_NS)
        assert read == (first * TICK_NS, added[first : first + 50])
