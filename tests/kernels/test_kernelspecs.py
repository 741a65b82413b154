"""Every variant of a Python kernelspec gives a child the environment that Jupyter would start."""

import json
import random
import sys

import pandas as pd
import pytest

from osorch.contracts.errors import KernelError
from osorch.guest import values
from osorch.kernels.port import KernelInput
from tests.tools import CONDA, require

PYTHON = str(CONDA / "bin" / "python")
LAUNCH = ["-m", "ipykernel_launcher", "-f", "{connection_file}"]
RUNNER = "import os, sys; os.environ['STUDY'] = 'runner'; os.execv(sys.argv[1], sys.argv[1:])"
WRAPPER = f"""#!/bin/sh
export MPLBACKEND=svg STUDY=wrapper LAB_API_KEY=0123456789abcdef
exec {PYTHON} -m ipykernel_launcher "$@"
"""
CUSTOM_KERNEL = """
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
class CustomKernel(IPythonKernel): pass
__import__('os').environ['STUDY'] = 'custom'
IPKernelApp.launch_instance(kernel_class=CustomKernel)
"""
SET_STUDY = "import os; os.environ['STUDY'] = {!r}"
COMMANDS = {
    "runner": [sys.executable, "-c", RUNNER, PYTHON, *LAUNCH],
    "wrapper": ["{resource_dir}/wrapper.sh", "-f", "{connection_file}"],
    "option": [
        PYTHON,
        *LAUNCH,
        f"--IPKernelApp.exec_lines={SET_STUDY.format('option')}",
    ],
    "profile": [PYTHON, *LAUNCH, "--profile=study", "--ipython-dir={resource_dir}"],
    "custom": [PYTHON, "{resource_dir}/custom.py", "-f", "{connection_file}"],
}


@pytest.fixture
def install_kernelspec(default_harness, tmp_path):
    require(PYTHON, "The conda environment")
    directory = tmp_path / "kernels" / "study"
    (directory / "profile_study" / "startup").mkdir(parents=True)
    (directory / "profile_study" / "startup" / "a.py").write_text(SET_STUDY.format("profile"))
    (directory / "custom.py").write_text(CUSTOM_KERNEL)
    (directory / "wrapper.sh").write_text(WRAPPER)
    (directory / "wrapper.sh").chmod(0o755)

    def write_kernelspec(argv):
        (directory / "kernel.json").write_text(json.dumps({"argv": argv, "language": "python"}))
        variables = default_harness.caller.variables | {"JUPYTER_PATH": str(tmp_path)}
        return {
            "kernel": "study",
            "caller": default_harness.caller.model_copy(update={"variables": variables}),
        }

    return write_kernelspec


@pytest.mark.parametrize("variant", COMMANDS)
def test_a_child_gets_the_commands_environment_inputs_seed_and_value(
    default_harness, install_kernelspec, tmp_path, variant
):
    options = install_kernelspec(COMMANDS[variant])
    values.dump(pd.DataFrame({"dose": [4]}), tmp_path / "frame")
    inputs = [KernelInput("trial.parquet", tmp_path / "frame", "0", "trial", "frame")]
    source = """import os, random, sys
!exit 3
[sys.prefix, os.environ['STUDY'], os.getenv('LAB_API_KEY'), trial.dose[0] * k, random.random()];"""

    result = default_harness.run_cells(
        source, inputs=inputs, parameters={"k": 2}, seed=7, **options
    )
    environment = default_harness.run_async(
        default_harness.placement.describe_environment(options["caller"], "study")
    )

    assert result.value == [str(CONDA), variant, None, 8, random.Random(7).random()]
    assert result.cells[0].failed_commands == ["`exit 3` exited with 3"]
    assert environment.language_version.startswith("3.9.")
    assert "pandas" in {package.name for package in environment.packages}


def test_a_wrappers_matplotlib_backend_applies(default_harness, install_kernelspec):
    options = install_kernelspec(COMMANDS["wrapper"])

    assert (
        default_harness.run_cells("import os; os.environ['MPLBACKEND']", **options).value == "svg"
    )


def test_interpreter_flags_and_the_matplotlib_option_apply(default_harness, install_kernelspec):
    options = install_kernelspec([sys.executable, "-I", "-O", *LAUNCH, "--matplotlib=agg"])
    source = "import matplotlib, sys; [sys.flags.optimize, matplotlib.get_backend(), hash('a')]"

    result = default_harness.run_cells(source, **options)

    assert result.value == [1, "agg", default_harness.run_cells("hash('a')").value]


def test_a_command_that_fails_is_reported_with_its_output(default_harness, install_kernelspec):
    options = install_kernelspec(["sh", "-c", "echo module: not found >&2; exit 1"])

    with pytest.raises(KernelError, match="module: not found"):
        default_harness.run_cells("1", **options)


def test_a_name_from_nb_conda_kernels_is_found(default_harness, tmp_path, monkeypatch):
    require(PYTHON, "The conda environment")
    (tmp_path / ".conda").mkdir()
    (tmp_path / ".conda" / "environments.txt").write_text(f"{CONDA}\n")
    monkeypatch.setenv("HOME", str(tmp_path))

    result = default_harness.run_cells(
        "import sys; sys.prefix", kernel=f"conda-env-{CONDA.name}-py"
    )

    assert result.value == str(CONDA.resolve())
