import pytest

from osorch.sandbox.error_hints import find_error_hint

DEFAULTS = {"confined": True, "writable": True, "network": False}


@pytest.mark.parametrize(
    ("error", "options", "expected"),
    [
        ("OSError: Network is unreachable", {}, 'permission_profile="network"'),
        ("OSError: Read-only file system: 'in.txt'", {"writable": False}, "Inputs are read-only"),
        ("OSError: Read-only file system: 'x'", {"writable": False}, '"workspace"'),
        ("PermissionError: Permission denied: '/data/in.txt.fai'", {}, "copy the input"),
        ("PermissionError: Permission denied: '/tmp/x'", {}, "TMPDIR, as `tempfile`"),
        ("FileNotFoundError: 'x'", {"confined": False}, "session.add"),
        ("EOFError: EOF when reading a line", {}, "`parameters`"),
    ],
)
def test_hint_names_the_remedy(error, options, expected):
    assert expected in find_error_hint(error, ["in.txt"], **DEFAULTS | options)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        ("ZeroDivisionError: division by zero", {}),
        ("OSError: Connection refused", {"network": True}),
        ("PermissionError: Permission denied", {"confined": False}),
    ],
)
def test_error_unrelated_to_confinement_has_no_hint(error, options):
    assert find_error_hint(error, [], **DEFAULTS | options) == ""
