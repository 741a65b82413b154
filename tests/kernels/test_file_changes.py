"""Files are attributed to the cell that wrote them, also in a large workspace."""

import pytest
from inotify_simple import INotify

from osorch.kernels import file_changes

CREATE_FILES = "for i in range(300): open(f'f{i}', 'w').close()"
MAP_FILE = "f = open({0!r}, 'w+b'); f.truncate(9); {0} = mmap.mmap(f.fileno(), 9); f.close()"
CELLS = [
    ("import mmap, os\n" + MAP_FILE.format("early"), ["early"]),
    (CREATE_FILES, sorted(f"f{index}" for index in range(300))),
    ("open('f1').read()", []),
    ("open('f2', 'a').write('x')", ["f2"]),
    ("os.makedirs('a/b'); open('a/b/c', 'w').close()", ["a/b/c"]),
    ("open('a/b/d', 'w').close()", ["a/b/d"]),
    ("os.rename('a', 'z')", ["z/b/c", "z/b/d"]),
    ("open('z/b/c', 'w').write('x')", ["z/b/c"]),
    ("open('t', 'w').close(); os.replace('t', 'f3'); os.remove('f4')", ["f3"]),
    ("os.mkdir('__pycache__'); open('__pycache__/x', 'w').close()", []),
    (MAP_FILE.format("late"), ["late"]),
    ("late[0] = 1", ["late"]),
    ("early[0] = 1", ["early"]),
    ("for i in range(20_000): open('f5').close()\nopen('last', 'w').close()", ["last"]),
]


@pytest.fixture(autouse=True)
def disable_periodic_scans(monkeypatch):
    monkeypatch.setattr(file_changes, "_FULL_SCAN_INTERVAL_RATIO", float("inf"))


def raise_limit_error(*arguments):
    raise OSError("limit reached")


@pytest.mark.parametrize("failing_method", [None, "__init__", "add_watch"])
def test_files_are_attributed_to_their_cells(default_harness, monkeypatch, failing_method):
    if failing_method:
        monkeypatch.setattr(INotify, failing_method, raise_limit_error)

    cells = default_harness.run_cells(*(source for source, _ in CELLS)).cells

    assert [(cell.source, cell.files) for cell in cells] == CELLS


def test_large_workspace_is_not_scanned_after_each_cell(default_harness, monkeypatch):
    scanned_directories, walk_subtree = [], file_changes.walk_subtree

    def record_scan(root, name, *arguments):
        scanned_directories.append(name)
        return walk_subtree(root, name, *arguments)

    monkeypatch.setattr(file_changes, "walk_subtree", record_scan)
    sources = [f"import os; os.mkdir('d{n}'); open('d{n}/x', 'w').close()" for n in range(20)]

    cells = default_harness.run_cells(CREATE_FILES, *sources).cells

    assert [cell.files for cell in cells[1:]] == [[f"d{n}/x"] for n in range(20)]
    assert scanned_directories.count("") == 3


def test_removed_input_is_restored_in_a_large_workspace(get_harness):
    harness = get_harness("landlock")
    kernel = harness.start_kernel(inputs=[harness.create_input("in.txt", "data")])

    cells = harness.execute_cells(kernel, CREATE_FILES, "import os; os.remove('in.txt')")
    [last_cell] = harness.execute_cells(kernel, "assert open('in.txt').read() == 'data'")
    harness.run_async(kernel.close())

    assert "Inputs are read-only" in cells[1].error
    assert (last_cell.status, last_cell.files) == ("ok", [])
