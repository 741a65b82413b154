"""The guest package is self-contained, and a kernel loads it once."""

import subprocess
from pathlib import Path

from osorch.sandbox.policy import GUEST_MAIN_PATH
from tests.tools import CONDA, require


def test_modules_import_on_python_3_9_without_osorch():
    python = require(CONDA / "bin" / "python", "Python 3.9")
    names = [path.stem for path in Path(GUEST_MAIN_PATH).parent.glob("[a-z]*.py")]
    source = f"""
import runpy, sys
runpy.run_path({GUEST_MAIN_PATH!r})
for name in {names}: __import__("_osorch_guest." + name)
print(sys.version_info[:2], "osorch" in sys.modules)"""

    assert subprocess.check_output([python, "-IBc", source], text=True) == "(3, 9) False\n"


def test_sdk_in_a_kernel_shares_the_loaded_value_codecs(default_harness):
    source = """
import sys, osorch, osorch.guest.values
values = sys.modules["_osorch_guest.values"]
[osorch.guest.values is values, osorch.InvalidRequest is values.InvalidRequest]"""

    assert default_harness.run_cells(source).value == [True, True]


def test_kernel_on_python_3_9_runs_the_shared_value_codecs(default_harness):
    python = str(require(CONDA / "bin" / "python", "Python 3.9"))
    caller = default_harness.caller.model_copy(update={"python": python})
    source = """
import sys, osorch.guest.values
[sys.version_info[:2], osorch.guest.values is sys.modules["_osorch_guest.values"]]"""

    assert default_harness.run_cells(source, caller=caller).value == [[3, 9], True]
