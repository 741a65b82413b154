"""The result of a completed child lists its warnings and non-fatal errors."""

from pathlib import Path

import pytest

import osorch
from osorch.rules.cell_warnings import MAX_WARNINGS
from tests.provenance.studies import get_verdicts, run_papermill, write_notebook


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("warnings.warn('did not converge')", ["UserWarning: did not converge"]),
        ("warnings.warn('failed:\\nraise max_iter')", ["UserWarning: failed: raise max_iter"]),
        (
            "warnings.simplefilter('always')\nfor _ in range(3): warnings.warn('a', FutureWarning)",
            ["FutureWarning: a (3 times)"],
        ),
        (
            "import joblib; joblib.Parallel(2)([joblib.delayed(lambda: warnings.warn('b'))()])",
            ["UserWarning: b"],
        ),
        ("class Unstable(Warning): pass\nwarnings.warn('c', Unstable)", ["Unstable: c"]),
        ("import sys; print('fit.py:1: INFO: started', file=sys.stderr)", []),
        ("warnings.simplefilter('ignore'); warnings.warn('hidden')", []),
        ("print('fit.py:1: UserWarning: only printed')", []),
    ],
)
def test_displayed_python_warnings_are_listed(session, code, expected):
    result = session.delegate({"code": f"import warnings\n{code}\n1"})

    assert (result.status, result.warnings) == ("completed", expected)


def test_warnings_over_the_limit_are_counted(session):
    code = f"import warnings\nfor n in range({MAX_WARNINGS + 5}): warnings.warn(str(n))"

    warnings = session.delegate({"code": code}).warnings

    assert len(warnings) == MAX_WARNINGS + 1 and warnings[-1].startswith("5 more")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise ValueError('column dose is missing')", ["ValueError: column dose is missing"]),
        ("import sys; sys.exit(3)", ["SystemExit: 3"]),
        ("import sys; sys.exit(0)", []),
    ],
)
def test_script_failure_under_the_run_magic_is_listed(session, source, expected):
    Path("step.py").write_text(source)

    result = session.delegate({"code": "%run step.py\n1"})

    assert result.value == 1
    assert [warning.split(" with ")[1].split(",")[0] for warning in result.warnings] == expected


def test_exit_zero_ends_a_notebook_in_its_run_rerun_and_exported_notebook(session):
    path = write_notebook(
        "early.ipynb",
        "import sys; open('first.txt', 'w').write('1')\nif stop: sys.exit(0)",
        "open('second.txt', 'w').write('2')",
        parameters="stop = False",
    )

    result = session.delegate({"notebook": path, "name": "early", "parameters": {"stop": True}})
    export = session.export("run")
    process, output = run_papermill(export / "notebooks" / "early.ipynb")

    assert (result.status, list(result.artifacts)) == ("completed", ["first.txt"])
    assert result.warnings == [
        "A cell called sys.exit(0), so 1 later code cell(s) were not executed."
    ]
    assert get_verdicts(osorch.rerun(export)) == {"early": "identical"}
    assert process.returncode == 0 and "first.txt: identical" in output
