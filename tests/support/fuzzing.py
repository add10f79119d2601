"""Damage for property tests of parsers."""

from hypothesis import strategies as st


@st.composite
def damaged(draw, original, words):
    """`original` with a few stretches replaced by noise or by `words`, and perhaps cut short."""
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        piece = draw(st.sampled_from(words) | st.binary(max_size=4))
        data[at : at + draw(st.sampled_from([len(piece), 0, 1, 3]))] = piece
    return bytes(data[: draw(st.none() | st.none() | st.integers(0, len(data)))])
