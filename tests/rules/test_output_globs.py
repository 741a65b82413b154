import pytest

from osorch.rules.output_globs import is_selected_output


@pytest.mark.parametrize(
    ("filename", "globs", "expected"),
    [
        ("a/b.csv", None, True),
        ("a/b.csv", [], False),
        ("a/b.csv", ["*.csv"], False),
        ("a/b.csv", ["**.csv"], True),
        ("a/b/c.csv", ["./a/"], True),
        ("fit[1].csv", ["fit[1].csv"], True),
    ],
)
def test_output_globs_select_files(filename, globs, expected):
    assert is_selected_output(filename, globs) is expected
