import subprocess
import sys
import sysconfig

import pandas as pd
import psutil
import pytest

from osorch.contracts.errors import KernelError
from osorch.guest import values
from osorch.kernels.port import KernelInput
from tests.projects import is_alive
from tests.tools import CONDA, require


def build_conda_caller(harness):
    python = require(CONDA / "bin/python", "The conda environment")
    variables = {"PATH": f"{CONDA}/bin:/usr/bin:/bin", "CONDA_PREFIX": str(CONDA)}
    return harness.caller.model_copy(update={"python": str(python), "variables": variables})


def find_root_templates():
    children = psutil.Process().children()
    return [
        process for process in children if is_alive(process) and "template" in process.cmdline()
    ]


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def test_a_conda_child_runs_its_programs_and_imports_user_modules(harness):
    files = {
        "helper.py": "from tools import TEXT",
        "tools/__init__.py": "import pkgutil; TEXT = pkgutil.get_data(__name__, 'a.txt').decode()",
        "tools/a.txt": "data",
    }
    write_files(harness.project, files)
    source = "import helper, sys\nout = !echo 2 | jq .+1 -M\n[helper.TEXT, out[0], sys.prefix]"

    result = harness.run_cells(source, caller=build_conda_caller(harness))

    assert result.value == ["data", "3", str(CONDA)] and result.filenames == []


def test_find_user_modules_returns_only_referenced_code(default_harness, tmp_path):
    names = ["a.py", "run.py", "dynamic.py", "space/b.py", "space/secret.csv", "unused.py", ".env"]
    write_files(tmp_path, dict.fromkeys(names, "") | {"a.py": "import space.b, osorch, json"})
    (tmp_path / "linked.py").symlink_to(tmp_path / ".env")
    caller = default_harness.caller.model_copy(update={"directory": str(tmp_path)})
    sources = ["%%time\nimport a, linked", "%run run.py\n%run .env", "x.import_module('dynamic')"]

    modules = default_harness.run_async(
        default_harness.placement.find_user_modules(caller, None, sources)
    )

    assert sorted(modules) == ["a.py", "dynamic.py", "run.py", "space/b.py"]


def test_a_cell_rewrites_a_module_that_an_earlier_run_has_left(default_harness, tmp_path):
    write_files(tmp_path, {"model.py": "RATE = 1"})
    caller = default_harness.caller.model_copy(update={"directory": str(tmp_path)})

    result = default_harness.run_cells(
        "%%writefile model.py\nRATE = 2", "import model; model.RATE", caller=caller
    )

    assert (result.value, result.filenames) == (2, ["model.py"])


def test_templates_are_dropped_when_packages_change(default_harness, tmp_path):
    write_files(tmp_path, {"one-1.dist-info/METADATA": ""})
    caller = default_harness.caller.model_copy(update={"sys_path": [str(tmp_path)]})
    before = default_harness.run_async(default_harness.placement.describe_environment(caller, None))
    assert "ModuleNotFoundError" in default_harness.run_cells("import two", caller=caller).error

    write_files(tmp_path, {"two-2.dist-info/METADATA": "", "two.py": "N = 2"})

    assert (
        default_harness.run_async(
            default_harness.placement.describe_environment(caller, None)
        ).digest
        != before.digest
    )
    assert default_harness.run_cells("import two; two.N", caller=caller).value == 2


def test_an_absent_kernel_lists_the_alternatives(default_harness):
    with pytest.raises(KernelError, match="python3"):
        default_harness.run_cells("1", kernel="absent")


def test_a_frame_round_trips_through_r_with_its_factors(harness):
    doses = pd.Categorical(["low", "high"], ["none", "low", "high"], ordered=True)
    frame_path = harness.create_directory() / "frame"
    values.dump(pd.DataFrame({"dose": doses, "y": [1.5, 2.0]}), frame_path)
    write_files(harness.project, {"third.R": "third <- 1 / 3"})
    text = 'é"`\\\n'

    result = harness.run_cells(
        'source("third.R"); cat("hello"); f <- file("open.txt", "w"); writeLines("whole", f)',
        "list(frame = data, text = text, third = third, draw = runif(1), k = k)",
        caller=build_conda_caller(harness),
        kernel="ir",
        seed=42,
        parameters={"text": text, "k": [1, 2]},
        inputs=[KernelInput("data.parquet", frame_path, "0", "data", "frame")],
    )

    assert result.value == {
        "frame": {"$artifact": "result.frame.parquet"},
        "text": text,
        "third": 1 / 3,
        "draw": pytest.approx(0.914806043496355),
        "k": [1, 2],
    }
    assert result.cells[0].outputs[0]["text"] == "hello"
    assert (result.workspace / "open.txt").read_text() == "whole\n"
    returned = values.load(result.workspace / "result.frame.parquet", "frame")
    pd.testing.assert_series_equal(returned.dose, pd.Series(doses, name="dose"))


def test_a_venv_in_the_project_and_its_editable_install_work_without_exposing_it(harness):
    venv = harness.project / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    write_files(site, {"links.pth": f"{sysconfig.get_path('purelib')}\n{harness.project}/src\n"})
    write_files(harness.project, {"src/mine/__init__.py": "N = 1", "src/notes.txt": "secret"})
    caller = harness.caller.model_copy(update={"python": str(venv / "bin/python")})
    source = "import mine, subprocess, sys\nsubprocess.check_call([sys.executable, '-V']); mine.N"

    first = harness.run_cells(source, caller=caller).value
    write_files(harness.project, {"src/mine/__init__.py": "N = 2"})

    assert (first, harness.run_cells(source, caller=caller).value) == (1, 2)
    assert harness.run_cells(f"open('{harness.project}/src/notes.txt')", caller=caller).error


def test_a_killed_template_is_replaced_and_its_kernels_keep_running(default_harness):
    kernel = default_harness.start_kernel()
    for process in find_root_templates():
        process.kill()

    assert default_harness.run_cells("1").value == 1
    assert default_harness.execute_cells(kernel, "2")[0].status == "ok"
    default_harness.run_async(kernel.close())


@pytest.mark.parametrize("source", ["1", "import pandas; 1"])
def test_a_suspended_template_is_replaced(default_harness, source):
    default_harness.run_cells(source)
    roots = find_root_templates()
    templates = [*roots, *(child for root in roots for child in root.children(recursive=True))]
    for process in templates:
        process.suspend()
    try:
        assert default_harness.run_cells(source).value == 1
    finally:
        for process in filter(is_alive, templates):
            process.resume()


def test_r_values_preserve_na_and_quit_is_an_error(default_harness):
    kernel = default_harness.start_kernel(caller=build_conda_caller(default_harness), kernel="ir")

    def capture_value(source):
        default_harness.execute_cells(kernel, source, capture=True)
        return (captured := default_harness.run_async(kernel.get_captured())) and captured.value

    assert capture_value("list(factor(c('a', NA)), c(x = NA, y = Inf))") == [
        ["a", None],
        {"x": None, "y": float("inf")},
    ]
    assert capture_value("data.frame(a = 1)") == {"$artifact": "result.parquet"}
    assert capture_value("x <- 1") is None
    assert "not success" in default_harness.execute_cells(kernel, "quit()")[0].error
    default_harness.run_async(kernel.close())


def test_r_displays_help_and_never_waits_for_stdin(default_harness):
    result = default_harness.run_cells(
        "?sum", "readline('name? ')", caller=build_conda_caller(default_harness), kernel="ir"
    )

    assert "sum(1:5, NA)" in result.cells[0].outputs[0]["data"]["text/plain"]
    assert "Nobody can type" in result.error
