"""The papermill engine runs a notebook in notebooks/ as stock papermill does."""

import os
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import nbformat
import papermill
import pytest

import osorch
from osorch.client.papermill import inputs as papermill_inputs
from osorch.client.papermill import selection as papermill_selection
from osorch.client.papermill.project import find_project_root, relocate_paths
from osorch.client.papermill.selection import FileSelection
from osorch.contracts.errors import InvalidRequest
from tests.client.papermill.commands import run_module
from tests.tools import CONDA, require

PROJECT_FILES = {
    "data/x.csv": "7",
    "data/private.csv": "private",
    "data/raw/a.bam": "reads",
    "data/raw/a.bam.bai": "index",
    "archive/old.csv": "old",
    "patients.csv": "private",
    "config.yaml": "archive: 1\ninput: data/x.csv\n",
    "src/util.py": "from .paths import DATA\ndef load(): return (DATA / 'x.csv').read_text()",
    "src/paths.py": "from pathlib import Path\nDATA = Path(__file__).resolve().parents[1] / 'data'",
    "src/unused.py": "",
    "results/stale.txt": "stale",
    "notebooks/helper.py": "VALUE = 1",
}
LAYOUT_CELLS = [
    "import os, sys\nfrom pathlib import Path\nimport helper\nsys.path.append('..')",
    "import src.util\nROOT = Path.cwd().parent\ntext = src.util.load() + open(source).read()",
    "open('../figures/y.txt', 'w').write(text + str(helper.VALUE));",
    "(ROOT / 'tables').mkdir(exist_ok=True)\nos.makedirs('../logs/empty', exist_ok=True)",
    "os.rename('../results/stale.txt', ROOT / 'tables' / 'moved.txt')",
    "os.chdir('..')\nopen(target, 'w').write(open('data/raw/a.bam').read());",
]


def create_project(root):
    for name, text in PROJECT_FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "figures").mkdir()


def run_notebook(sources, cwd="notebooks", engine_name="osorch", **options):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells.insert(
        0, nbformat.v4.new_code_cell("source = target = ''", metadata={"tags": ["parameters"]})
    )
    kernelspec = {"name": "python3", "display_name": "Python", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec})
    nbformat.write(notebook, "notebooks/a.ipynb")
    return papermill.execute_notebook(
        "notebooks/a.ipynb", None, cwd=cwd, engine_name=engine_name, progress_bar=False, **options
    )


def read_tree(root):
    return {
        str(path.relative_to(root)): path.is_file() and path.read_text()
        for path in root.rglob("*")
        if {".osorch", "__pycache__", "a.ipynb"}.isdisjoint(path.parts)
    }


@pytest.fixture
def root(project, monkeypatch):
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(project.config))
    create_project(project.path)
    return project.path


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_project_changes_match_stock_papermill_and_are_reproduced(project, root, isolation):
    project.configure(isolation=isolation)
    stock_root = shutil.copytree(root, root.parent / "stock")
    for directory, engine_name in ((stock_root, None), (root, "osorch")):
        os.chdir(directory)
        parameters = {"source": "../data/x.csv", "target": f"{directory}/results/z.txt"}
        notebook = run_notebook(LAYOUT_CELLS, engine_name=engine_name, parameters=parameters)

    assert read_tree(root) == read_tree(stock_root)
    assert Path("figures/y.txt").read_text() == "771"
    run_module("osorch", "export", "run", notebook.metadata.osorch.session_id)
    [archive] = Path("run").rglob("*.zip")
    assert {name for name in zipfile.ZipFile(archive).namelist() if name[-1] != "/"} == {
        *("data/x.csv", "data/raw/a.bam", "data/raw/a.bam.bai", "results/stale.txt"),
        *("src/util.py", "src/paths.py", "notebooks/helper.py"),
    }
    run_module("osorch", "rerun", "run")
    run_module("papermill", "run/notebooks/a.ipynb", "out.ipynb")


@pytest.mark.parametrize(
    "listing",
    [
        "glob.glob(directory + '/*')",
        "list(pathlib.Path(directory).rglob('*'))",
        "list(os.walk(directory))",
    ],
)
@pytest.mark.parametrize("directory", ["../archive", "../data", "../data/raw"])
def test_listing_a_directory_that_was_not_passed_whole_fails(root, directory, listing):
    # Encoded, both are known only at run time.
    sources = [
        "import glob, os, pathlib; open('../data/x.csv')",
        f"directory = bytes.fromhex({directory.encode().hex()!r}).decode()",
        f"eval(bytes.fromhex({listing.encode().hex()!r}))",
    ]

    with pytest.raises(papermill.PapermillExecutionError, match="OSORCH_PAPERMILL_FILES"):
        run_notebook(sources)


def test_a_glob_in_the_code_gets_its_matches(root):
    notebook = run_notebook(["import glob; print(glob.glob('../data/x*.csv'))"])

    assert notebook.cells[1].outputs[0].text == "['../data/x.csv']\n"


def test_a_matplotlibrc_applies_and_pager_output_is_omitted(root):
    Path("notebooks/matplotlibrc").write_text("lines.linewidth: 9")

    notebook = run_notebook(["import matplotlib as mpl; mpl.rcParams['lines.linewidth']", "len?"])

    assert notebook.cells[1].outputs[0].data["text/plain"] == "9.0"
    assert notebook.cells[2].outputs == []


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_links_hidden_files_times_and_modes_match_stock_papermill(project, root, isolation):
    project.configure(isolation=isolation)
    for name in ("results/run1/m.txt", "data/x.zarr/.zarray", "results/.log", "results/swap"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    Path("results/latest").symlink_to("run1")
    Path("data/current.csv").symlink_to("x.csv")
    Path("data/appended.csv").symlink_to("../archive/old.csv")
    Path("patients.csv").chmod(0o600)
    os.utime("results/stale.txt", (1e9, 1e9))
    stock_root = shutil.copytree(root, root.parent / "stock", symlinks=True)
    sources = [
        "import os, shutil; from pathlib import Path; os.chdir('..')",
        "os.rename('results/latest', 'results/previous'); os.mkdir('results/latest')",
        "Path('results/latest/m.txt').write_text('two')",
        "os.remove('data/current.csv'); Path('data/current.csv').write_text('new')",
        "for name in ('data/appended.csv', 'results/.log'): open(name, 'a').write('+')",
        "shutil.copytree('data/x.zarr', 'results/x.zarr'); os.rename('patients.csv', 'moved.csv')",
        "os.remove('results/swap'); os.mkdir('results/swap'); Path('results/swap/a').touch()",
        "Path('time.txt').write_text(str(os.path.getmtime('results/stale.txt')))",
    ]
    for directory, engine_name in ((stock_root, None), (root, "osorch")):
        os.chdir(directory)
        run_notebook(sources, engine_name=engine_name)

    assert Path("results/previous/m.txt").read_text() == "results/run1/m.txt"
    shutil.rmtree("results/previous")  # The renamed link has become a copy.
    (stock_root / "results/previous").unlink()
    assert read_tree(root) == read_tree(stock_root)
    assert Path("moved.csv").stat().st_mode & 0o777 == 0o600


def test_a_database_that_is_open_elsewhere_is_read_whole_and_never_overwritten(root):
    with closing(sqlite3.connect("data/live.db", autocommit=True)) as writer:
        writer.executescript(
            "PRAGMA journal_mode=wal; CREATE TABLE t (x); INSERT INTO t VALUES (1)"
        )
        connect = "import sqlite3; database = sqlite3.connect('../data/live.db')"

        notebook = run_notebook([connect, "database.execute('SELECT x FROM t').fetchall()"])
        with pytest.raises(osorch.OsorchError, match="another process has open"):
            run_notebook([connect, "database.execute('DROP TABLE t'); database.close()"])

        assert notebook.cells[2].outputs[0].data["text/plain"] == "[(1,)]"
        assert Path("data/live.db-wal").exists()
        assert writer.execute("SELECT x FROM t").fetchall() == [(1,)]


def test_run_from_the_project_root_sees_only_named_paths(root):
    code = "import os\nopen('figures/y.txt', 'w').write(open('data/x.csv').read())"

    run_notebook([code, "assert not os.path.exists('evihcra'[::-1])"], cwd=None)

    assert Path("figures/y.txt").read_text() == "7"


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_path_outside_the_project_fails_with_the_rule(project, root, caplog, isolation):
    project.configure(isolation=isolation)
    (root.parent / "secret.txt").write_text("secret")

    with pytest.raises(InvalidRequest, match=r"sees only the project .* \.here"):
        run_notebook(["1"], parameters={"source": ["../../secret.txt"]})
    for code in ("open('../../secret.txt').read()", "open('../../new.txt', 'w')"):
        caplog.clear()
        with pytest.raises(papermill.PapermillExecutionError):
            run_notebook([code])
        assert f"outside the project {root}" in caplog.text
        assert f"confined to the project {root}" in caplog.text


def test_large_directories_are_not_copied(root, monkeypatch, caplog):
    for module in (papermill_inputs, papermill_selection):
        monkeypatch.setattr(module, "MAX_FILES", 20)
    for index in range(30):
        Path(f"data/raw/{index}.png").touch()
        Path(f"notebooks/{index}.log").touch()
    code = "import os\nprint(len(os.listdir('../data/raw')), file=open('../data/raw/count', 'w'))"

    run_notebook([code])

    assert Path("data/raw/count").read_text() == "32\n"
    assert "too large to copy" in caplog.text


def test_removal_spares_files_that_the_notebook_was_not_given(root, caplog):
    Path("results/.env").touch()
    Path("link").symlink_to("archive")

    run_notebook(["import shutil\nshutil.rmtree('../results')\nshutil.move('../link', 'moved');"])

    assert os.listdir("results") == [".env"]
    assert "The notebook removed results" in caplog.text
    assert Path("archive/old.csv").read_text() == Path("notebooks/moved/old.csv").read_text()


def test_nbclient_options_are_applied_or_reported(root, caplog):
    with pytest.raises(papermill.PapermillExecutionError, match="ZeroDivisionError"):
        run_notebook(["1 / 0", "open('after', 'w').close()"], iopub_timeout=9, allow_errors=True)

    assert Path("notebooks/after").exists()
    assert "iopub_timeout has no effect" in caplog.text


def test_r_notebook_reads_and_writes_sibling_directories(root, monkeypatch):
    kernels = require(CONDA / "share" / "jupyter" / "kernels" / "ir", "IRkernel").parent
    monkeypatch.setenv("JUPYTER_PATH", str(kernels.parent))

    run_notebook(
        ["cat(scan(file.path('..', 'data', 'x.csv')), file = '../figures/y.txt')"], kernel_name="ir"
    )

    assert Path("figures/y.txt").read_text() == "7"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("open(os.path.join(os.pardir, 'data', 'x.csv'))", "data/x.csv"),
        ("base = os.path.dirname(os.getcwd())\nopen(base + '/data/x.csv')", "data/x.csv"),
        ("DATA = Path('..').resolve() / 'data'\nprint(DATA)\nread(DATA / 'x.csv')", "data/x.csv"),
        ("for name in ['x', 'y']:\n    read(f'../data/{name}.csv')", "data/x.csv"),
        ("[read('../data/{}.csv'.format(name)) for name in ('x',)]", "data/x.csv"),
        ("read('../{}/{name:s}.{}'.format('data', 'csv', name='x'))", "data/x.csv"),
        ("read('../data/%s.csv' % get_name())", "data/private.csv data/x.csv"),
        ("def load(root): return root / 'data' / 'x.csv'", "data/x.csv"),
        ("r = Path.cwd()\nwhile not found(r): r = r.parent\nread(r / 'data/x.csv')", "data/x.csv"),
        ("read(here('data/x.csv'))", "data/x.csv"),
        ("Path('../data').rglob('*.bai')", "data/raw/a.bam.bai"),
        ("os.listdir('../archive')", "archive/old.csv"),
        ("sql(\"select * from '../data/x.csv'\")", "data/x.csv"),
        ("connect('sqlite:///../data/x.csv')", "data/x.csv"),
        ("name = 'x'\n!wc ../data/{name}.csv", "data/x.csv"),
        ("%cd ..\nopen('data/x.csv')", "data/x.csv"),
        ("%%bash\ncat ../data/x.csv", "data/x.csv"),
        ("%run ../src/paths.py", "src/paths.py"),
        ("load(open('../config.yaml'))", "config.yaml data/x.csv"),
        (
            "sys.path.insert(0, '../src')\nfrom paths import DATA as D\nread(D / 'x.csv')",
            "data/x.csv src/paths.py",
        ),
        ("os.chdir('..')\nframe['archive']\nshow('*' * 9, '.', f'{a}e', f'{a}/{b}', '')", ""),
        ("Path('..')\ndef load(d): return os.listdir(d), d.glob('*.csv'), d / name", ""),
        ("FIGURES = Path('../figures')\nsave(FIGURES / f'{name}.csv')", ""),
    ],
)
def test_selection_holds_exactly_the_referenced_files(tmp_path, source, expected):
    root = tmp_path / "study [1]"
    create_project(root)
    selection = FileSelection(root / "notebooks", root, selects_data=True)

    selection.add_notebook([{"cell_type": "code", "source": source}], "python")

    files = sorted(str(path.relative_to(root)) for path in selection.paths if path.is_file())
    assert (files, selection.root, selection.warnings) == (expected.split(), root, [])


@pytest.mark.parametrize(
    ("paths", "working_directory", "input_path", "expected"),
    [
        (["p/.git/x", "p/a/b/n.ipynb"], "p/a/b", "n.ipynb", "p"),
        (["p/notebooks/n.ipynb", "p/notebooks/.osorch/x"], "p/notebooks", "n.ipynb", "p"),
        (["p/qc/n.ipynb"], "p/qc", "qc/n.ipynb", "p"),
        (["p/qc/n.ipynb", "p/data/x"], "p/qc", "n.ipynb", "p"),
        (["p/notebooks/n.ipynb", "data/x"], "p", "notebooks/n.ipynb", "p"),
        (["p/n.ipynb", "other/x"], "p", "n.ipynb", "p"),
        (
            [".git/x", "home/.git/x", "home/notebooks/n.ipynb"],
            "home/notebooks",
            "n.ipynb",
            "home/notebooks",
        ),
    ],
)
def test_project_root_detection(
    tmp_path, monkeypatch, paths, working_directory, input_path, expected
):
    monkeypatch.setenv("HOME", str(tmp_path / "home" if "home" in expected else tmp_path.parent))
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()

    assert find_project_root(tmp_path / working_directory, input_path) == tmp_path / expected


def test_relocation_changes_only_paths_under_the_root():
    source = """x = ['/p/{}.csv', f"/p/{1}", "cat '/p/a'", '/pp/a', 'x/p/a', r'/p']  # '/p"""
    variables = {"_osorch_root": "/w"}

    exec(relocate_paths(source, "python", Path("/p"), Path("/p/notebooks")), variables)

    assert variables["x"] == ["/w/{}.csv", "/w/1", "cat '/w/a'", "/pp/a", "x/p/a", "/w"]
