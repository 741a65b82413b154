"""Hints for the errors that confinement or the lack of standard input causes."""

import re

READ_ONLY_HINT = (
    "Inputs are read-only, as is everything outside the child's working directory and TMPDIR. "
    "Write to a new file name in the working directory."
)
_LINKED_INPUT_HINT = (
    "On this machine a very large input is a link or a mount into a read-only directory, where no "
    "file can be created beside it. Give the tool an output path in the working directory, or copy "
    "the input there first."
)
_NO_WORKSPACE_HINT = 'This child may not write files. Give it `permission_profile="workspace"`.'
_MISSING_INPUT_HINT = (
    "A child can read only its inputs. Pass this file with `session.add(path)` and "
    "`artifact_ids`, or with `-i FILE`, and open it by its own name."
)
_NO_NETWORK_HINT = 'A child has no network unless it is given `permission_profile="network"`.'
_NO_SCRATCH_HINT = (
    "On this machine a child has no /tmp or /dev/shm. Put scratch files in TMPDIR, as `tempfile` "
    "does, and share memory through `multiprocessing.shared_memory`."
)
NO_STDIN_HINT = "Nobody can type into a child. Pass the value in `parameters` instead."
_EXIT_HINT = "The code exited, which is not success unless it is Python's `sys.exit(0)`."
_MODULE_HINT = (
    "If this module is your own, import it by its literal name so that it is found, or pass it "
    "with `session.add(path)` and `artifact_ids`, or with `-i FILE`."
)

_NETWORK_ERROR = re.compile(
    r"Network is unreachable|name resolution|Name or service not known|Connection refused"
    r"|Could not resolve|Couldn't (resolve|connect)|cannot open URL|gaierror|ConnectError"
)
_WRITE_ERROR = re.compile(r"Read-only file system|Device or resource busy")
_PERMISSION_ERROR = re.compile(r"Permission denied|Operation not permitted")
_STORED_INPUT = re.compile(r"/(objects/\w\w|late|cache)/[0-9a-f]{16}")
_SCRATCH_ERROR = re.compile(r"Permission denied: '/(tmp|dev/shm)(/[^/]*)?'")
_MISSING_FILE_ERROR = re.compile(
    r"FileNotFoundError|No such file or directory|cannot open (the connection|file)"
    r"|does not exist|non-existent directory"
)


def find_error_hint(
    error: str, inputs: list[str], *, confined: bool, writable: bool, network: bool
) -> str:
    """Return the hint for `error`, an exception's name and message, or an empty string."""
    if error.startswith(("StdinNotImplementedError", "EOFError: EOF when reading")):
        return NO_STDIN_HINT
    if error.startswith("SystemExit"):
        return _EXIT_HINT
    if error.startswith("ModuleNotFoundError"):
        return _MODULE_HINT
    if confined and not network and _NETWORK_ERROR.search(error):
        return _NO_NETWORK_HINT
    if confined and _SCRATCH_ERROR.search(error):
        return _NO_SCRATCH_HINT
    if confined and (_WRITE_ERROR.search(error) or _PERMISSION_ERROR.search(error)):
        basenames = (re.escape(name.rpartition("/")[2]) for name in inputs)
        is_beside_input = any(re.search(rf"/{name}[.-]\w+['\"]", error) for name in basenames)
        if writable and (is_beside_input or _STORED_INPUT.search(error)):
            return f"{READ_ONLY_HINT} {_LINKED_INPUT_HINT}"
        if any(re.search(rf"['\"/]{re.escape(name)}['\"/]", error) for name in inputs):
            return READ_ONLY_HINT
        hint = READ_ONLY_HINT if writable else _NO_WORKSPACE_HINT
        return hint if _WRITE_ERROR.search(error) else f"{_MISSING_INPUT_HINT} {hint}"
    return _MISSING_INPUT_HINT if _MISSING_FILE_ERROR.search(error) else ""
