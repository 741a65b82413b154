"""What a template imports ahead of a child depends on that child alone."""

import importlib.util
import sysconfig

import pytest

from osorch.kernels import templates
from osorch.kernels.port import KernelInput
from osorch.kernels.preloads import LIBRARIES, select_preloads

SITES = [sysconfig.get_path("purelib")]
LIST_MODULES = "sorted(vars(__import__('sys'))['modules'])"


def select_names(*sources, inputs=()):
    return {name for step in select_preloads(sources, inputs, SITES) for name in step}


@pytest.mark.parametrize(
    ("sources", "name", "is_selected"),
    [
        (["%matplotlib inline\nimport seaborn as sns"], "seaborn", True),
        (["files = !ls\nfrom sklearn.svm import SVC"], "sklearn.svm", True),
        (["from sklearn.svm import SVC"], "sklearn.svm.SVC", False),
        (["print(1)", "def fit():\n    import sympy"], "sympy", True),
        (["import sympy, os\nos.environ['A'] = '1'"], "sympy", True),
        (["import sympy; import os; os.environ['A'] = '1'"], "sympy", True),
        (["# os.environ\nimport sympy"], "sympy", True),
        (["import os; os.environ['A'] = '1'; import sympy"], "sympy", False),
        (["%run setup.py", "import sympy"], "sympy", False),
        (["from os import environ as e", "e['A'] = '1'", "import sympy"], "sympy", False),
        (["import os\npath = os.environ.get('DATA')", "import sympy"], "sympy", True),
        (["import written_by_an_earlier_cell, sympy"], "sympy", False),
        (["%env A=1", "import sympy"], "sympy", False),
        (["import warnings\nwarnings.simplefilter('error')\nimport sympy"], "sympy", False),
        (["print(1)", "import seaborn"], "seaborn", False),
        (["PIL.ImageFilter.BLUR", "import PIL.ImageFilter"], "PIL.ImageFilter", False),
        (["import pandas\npandas.DataFrame()"], "pyarrow.parquet", True),
        (["import pandas, pyarrow\npandas.DataFrame()"], "pyarrow.parquet", False),
        (["import joblib.test"], "joblib.test", False),
        (["import numpy.f2py"], "numpy.f2py", False),
        (["import antigravity, pytest"], "pytest", False),
        (["import numpy as"], "numpy", False),
    ],
)
def test_selection_follows_the_childs_own_code(sources, name, is_selected):
    assert (name in select_names(*sources)) == is_selected


def test_user_modules_are_scanned_where_they_are_imported(tmp_path):
    path = tmp_path / "settings.py"
    path.write_text("import os, sympy\nos.environ['OMP_NUM_THREADS'] = '4'")

    names = select_names("import settings, numpy", inputs=[KernelInput("settings.py", path, "0")])

    assert names == {"sympy"}


def test_a_child_sees_the_same_modules_whatever_its_siblings_import(default_harness):
    sources = ["import numpy", LIST_MODULES]
    before = default_harness.run_cells(*sources).value

    for sibling in ("import statsmodels.api", "import numpy, polars, seaborn, PIL.ImageFilter"):
        assert default_harness.run_cells(f"{sibling}; 1").value == 1

    assert default_harness.run_cells(*sources).value == before
    assert "pandas" not in before


def test_imports_are_executed_before_the_first_cell(default_harness):
    assert (
        "scipy.special"
        in default_harness.run_cells(LIST_MODULES + " or 0", "import scipy.special", "_").value
    )


def test_a_matplotlibrc_among_the_inputs_applies(default_harness):
    source = "import matplotlib.pyplot as plt; plt.rcParams['lines.linewidth']"
    rc_file = default_harness.create_input("matplotlibrc", "lines.linewidth: 9")

    assert [
        default_harness.run_cells(source, inputs=inputs).value for inputs in ([], [rc_file])
    ] == [1.5, 9]


@pytest.mark.parametrize(
    "side_effect",
    [
        "print('imported')",
        "import threading; threading.Timer(600, id).start()",
        "import os; 'OSORCH_SEED' in os.environ or os.abort()",
        "import os; os.environ['OSORCH_SEED']",
    ],
)
def test_a_library_that_cannot_be_preloaded_is_imported_by_each_child(
    default_harness, tmp_path, side_effect
):
    (tmp_path / "bottleneck-1.dist-info").mkdir()
    (tmp_path / "bottleneck.py").write_text(f"{side_effect}\nimport os; PID = os.getpid()")
    caller = default_harness.caller.model_copy(update={"sys_path": [str(tmp_path)]})

    for _ in range(2):
        result = default_harness.run_cells(
            "import bottleneck, os; bottleneck.PID == os.getpid()", caller=caller
        )
        assert result.value is True


def test_children_start_when_their_templates_exceed_the_limit(default_harness, monkeypatch):
    monkeypatch.setattr(templates, "MAX_TEMPLATES", 2)
    sources = ["import yaml, jinja2, tqdm; 1", "import jinja2; 1", "import yaml, tqdm; 1"]

    assert [default_harness.run_cells(source).value for source in sources] == [1, 1, 1]
    assert len(default_harness.placement._templates._templates) <= 2


def test_preloading_changes_no_seeded_draw(default_harness):
    installed = [name for name in LIBRARIES if importlib.util.find_spec(name)]
    imports = f"import sklearn.ensemble, scipy.stats, {', '.join(installed)}"
    draws = """import random, numpy as np
[random.random(), random.Random().random(), np.random.rand(), np.random.default_rng().random(),
 np.random.RandomState().rand(), int(sympy.randprime(1, 10**12))]"""

    preloaded = default_harness.run_cells(imports, draws).value

    assert default_harness.run_cells("import os; os.environ;", imports, draws).value == preloaded
