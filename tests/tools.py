"""Programs that some tests need and pip does not install. `.ci/run` provides them."""

import os
from pathlib import Path

import pytest

TOOLS = Path(__file__).parent.parent / ".tools"
CONDA = TOOLS / "conda"


def require(path, description):
    """Return `path`, or skip the test where it is missing. In CI, fail instead."""
    if not path or not Path(path).exists():
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test(f"{description} is not installed; .ci/run installs it")
    return Path(path)
