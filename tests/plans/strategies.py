"""Hypothesis strategies for the JSON values in plans."""

from hypothesis import strategies as st

LOOKALIKES = st.sampled_from(["no", "1e-3", "008", "None", "~", "", "<<", "a\nb", "2024-01-02"])
TEXTS = LOOKALIKES | st.text(st.characters(exclude_categories=["Cs"]))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)
