from hypothesis import given
from hypothesis import strategies as st

from osorch.formats.text import strip_colors, strip_escape_sequences, truncate_end, truncate_middle
from osorch.formats.units import format_duration, format_size


def test_truncate_middle_keeps_both_ends_and_counts_the_rest():
    assert truncate_middle("abcd", 4) == "abcd"
    assert truncate_middle(f"ab{'-' * 1000}cd", 4) == "ab\n[1,000 characters left out]\ncd"


def test_truncate_end_counts_the_ellipsis():
    assert [truncate_end(text, 3) for text in ("abc", "abcd")] == ["abc", "ab…"]


@given(st.integers(0, 10**5), st.integers(42, 1000))
def test_count_marker_makes_max_length_a_hard_limit(length, max_length):
    assert len(truncate_middle("x" * length, max_length, count_marker=True)) <= max_length


def test_only_strip_escape_sequences_removes_cursor_movements_and_hyperlinks():
    text = "\x1b[31mred\x1b[0m\x1b[2J\x1b]8;;target\x07"

    assert strip_colors(text) == "red\x1b[2J\x1b]8;;target\x07"
    assert strip_escape_sequences(text) == "red"


def test_durations_and_sizes_use_the_largest_unit():
    assert [*map(format_duration, (1.25, 61, 3660))] == ["1.2 s", "1 min 1 s", "1 h 1 min"]
    assert [*map(format_size, (1023, 1536, 2**40))] == ["1023 bytes", "1.5 KiB", "1.0 TiB"]
