import asyncio
import gzip
import zipfile

import pandas as pd
import pytest

from osorch.contracts.execution import Resources
from osorch.guest import values
from osorch.kernels.port import KernelInput
from tests.projects import wait_until


def test_text_keeps_its_order_and_survives_a_crash(harness):
    result = harness.run_cells(
        "import os; print('a'); os.system('echo b'); display(1); print('c')",
        "print('last words'); os.abort()",
    )

    assert [output.get("text") for output in result.cells[0].outputs] == ["a\nb\n", None, "c\n"]
    assert (result.cells[1].status, result.cells[1].outputs[0]["text"]) == ("died", "last words\n")
    assert "SIGABRT" in result.error


def test_excessive_output_is_truncated_to_its_head_and_tail(default_harness):
    source = "print('first')\nfor _ in range(1000): print('x' * 2**20)\nprint('last')"
    (cell,) = default_harness.run_cells(source).cells

    head, notice, tail = (output["text"] for output in cell.outputs)
    assert cell.truncated and "truncated" in notice
    assert head.startswith("first") and tail.endswith("last\n") and len(head + tail) <= 2**20


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("input()", "Nobody can type"),
        ("import sys; sys.exit(3)", "not success"),
        ("exit(1)", "not success"),
        ("raise SystemExit('0')", "not success"),
        ("import os; os._exit(0)", "exited with code 0"),
        ("def f(): return 1 / 0\nf()", "ZeroDivisionError"),
    ],
)
def test_a_failing_cell_reports_its_error_and_skips_later_cells(
    default_harness, source, expected_message
):
    result = default_harness.run_cells(source, "open('after', 'w')")

    assert expected_message in result.error and "\x1b" not in result.error
    assert len(result.cells) == 1 and result.filenames == []


@pytest.mark.parametrize("source", ["import sys; sys.exit(0)", "raise SystemExit", "exit()"])
def test_exit_status_zero_succeeds_and_skips_later_cells(default_harness, source):
    [cell] = default_harness.run_cells(
        f"print('done')\n{source}\nprint('unreachable')", "1 / 0"
    ).cells

    assert (cell.status, cell.exited) == ("ok", True)
    assert cell.outputs == [{"output_type": "stream", "name": "stdout", "text": "done\n"}]


def test_interrupt_wakes_a_cell_that_awaits(default_harness):
    kernel = default_harness.start_kernel()

    def interrupt_kernel(_):
        default_harness.loop.create_task(kernel.interrupt())

    source = "import asyncio; print('waiting')\nawait asyncio.sleep(600)"
    [cell] = default_harness.execute_cells(kernel, source, on_output=interrupt_kernel)
    default_harness.run_async(kernel.close())

    assert cell.status == "interrupted"


def test_text_printed_between_cells_precedes_the_next_cells_output(default_harness):
    launch = default_harness.build_launch()
    kernel = default_harness.run_async(default_harness.placement.start_kernel(launch))
    source = """import os, threading, time
def print_when_released():
    while not os.path.exists('released'): time.sleep(0.01)
    print('thread'); os.mkdir('printed')
threading.Thread(target=print_when_released).start()"""
    default_harness.execute_cells(kernel, source)
    (launch.workspace / "released").touch()
    wait_until((launch.workspace / "printed").exists)
    default_harness.run_async(asyncio.sleep(0.1))

    [cell] = default_harness.execute_cells(kernel, "print('cell')")
    default_harness.run_async(kernel.close())

    assert cell.outputs[0]["text"] == "thread\ncell\n"


def test_memory_is_counted_over_all_processes(harness):
    allocate = "import time; x = b'x' * (150 << 20); time.sleep(60)"
    source = f"""import subprocess, sys
[p.wait() for p in [subprocess.Popen([sys.executable, '-c', {allocate!r}]) for _ in range(3)]]"""

    assert (
        "resources.memory" in harness.run_cells(source, resources=Resources(memory="400MiB")).error
    )


def test_each_cell_lists_exactly_its_files(harness):
    result = harness.run_cells(
        "import os; os.mkdir('d'); open('d/a', 'w').write('1')\n"
        "os.mkfifo('f'); os.symlink('/', 'l')",
        "open('d/a').read()",
        "open('d/a', 'w').write('2'); open('b', 'w').close()",
    )

    assert [cell.files for cell in result.cells] == [["d/a"], [], ["b", "d/a"]]


def test_open_files_are_flushed_when_the_kernel_closes(harness):
    result = harness.run_cells(
        "import gzip, zipfile\n"
        "a = open('a', 'w'); a.write('a'); g = gzip.open('g', 'wt'); g.write('g')\n"
        "z = zipfile.ZipFile('z', 'w'); z.writestr('n', 'z')"
    )

    assert (result.workspace / "a").read_text() == "a"
    assert gzip.decompress((result.workspace / "g").read_bytes()) == b"g"
    assert zipfile.ZipFile(result.workspace / "z").read("n") == b"z"


def test_the_last_expression_is_captured_once(default_harness):
    assert default_harness.run_cells("n = [1, 2]", "n.pop();").value == 2
    assert default_harness.run_cells("5", "x = 1").captured is None
    assert "no JSON form" in default_harness.run_cells("object()").captured.problem


def test_tables_are_captured_from_a_read_only_child_and_overwrite_nothing(harness):
    frame = "import pandas as pd, numpy as np\nf = pd.DataFrame({'a': [1]})\n"
    nested = harness.run_cells(frame + "{'../k': [f, np.ones(2)]}", writable=False)
    colliding = harness.run_cells(frame + "open('result.parquet', 'w').write('mine'); f")

    names = ["result._k.0.parquet", "result._k.1.npy"]
    assert nested.value == {"../k": [{"$artifact": name} for name in names]}
    assert nested.cells[0].files == nested.filenames == names
    assert colliding.value == {"$artifact": "result-2.parquet"}
    assert (colliding.workspace / "result.parquet").read_text() == "mine"


def test_multiprocessing_and_scripts_work_in_the_sandbox(harness):
    result = harness.run_cells(
        "import multiprocessing as mp, numpy as np, os, shutil, subprocess, tempfile\n"
        "def draw(queue): print('worker'); queue.put(np.random.default_rng().random())\n"
        "queue = mp.Queue(); workers = [mp.Process(target=draw, args=[queue]) for _ in 'ab']\n"
        "for w in workers: w.start(); w.join()\n"
        "with mp.Manager() as manager: manager.list([1])\n"
        "open(os.path.expanduser('~/s'), 'w').write('#!/bin/sh\\necho ran')\n"
        "shutil.copy2(os.path.expanduser('~/s'), 's'); os.chmod('s', 0o755); tempfile.mkstemp()\n"
        "[queue.get() != queue.get(), subprocess.getoutput('./s')]"
    )

    assert result.value == [True, "ran"]
    assert result.cells[0].outputs[0]["text"] == "worker\nworker\n"


def test_joblib_shares_large_arrays_with_its_workers(harness):
    pytest.importorskip("joblib")
    source = (
        "import joblib, numpy as np\n"
        "joblib.Parallel(2)(joblib.delayed(np.sum)(np.ones(10**6)) for _ in 'ab')"
    )

    assert harness.run_cells(source).value == [10**6] * 2


def test_launch_sets_the_thread_count_and_the_hash_seed(default_harness):
    source = "import os, numpy; [os.environ['OMP_NUM_THREADS'], hash('a')]"
    default = default_harness.run_cells(source).value
    configured = default_harness.run_cells(source, resources=Resources(cpus=2), hash_seed=5).value

    assert (default[0], configured[0]) == ("1", "2") and default[1] != configured[1]


def test_a_running_kernel_accepts_interrupts_inputs_and_files(harness):
    launch = harness.build_launch()
    kernel = harness.run_async(harness.placement.start_kernel(launch))
    frame_path = harness.create_directory() / "frame"
    values.dump(pd.DataFrame({"a": [4]}), frame_path)

    def interrupt_kernel(_):
        harness.loop.create_task(kernel.interrupt())

    (interrupted_cell,) = harness.execute_cells(
        kernel, "x = 1; print(x)\nwhile True: pass", on_output=interrupt_kernel
    )
    harness.run_async(
        kernel.bind_input(KernelInput("late.parquet", frame_path, "0", "late", "frame"))
    )
    harness.run_async(kernel.write_file("authored", b""))
    (last_cell,) = harness.execute_cells(kernel, "x + late.a[0]", capture=True)
    harness.run_async(kernel.close())

    assert (interrupted_cell.status, last_cell.files) == ("interrupted", [])
    assert harness.run_async(kernel.get_captured()).value == 5
    assert [path.name for path in launch.workspace.iterdir()] == ["authored"]


def test_pager_payloads_become_outputs(default_harness):
    cells = default_harness.run_cells("len?", "%prun sum(range(9))").cells

    assert "number of items" in str(cells[0].outputs)
    assert "function calls" in str(cells[1].outputs)


def test_interrupt_reaches_a_cell_that_was_sent_but_has_not_begun(default_harness):
    kernel = default_harness.start_kernel()
    block_shell = "import asyncio, time; asyncio.get_running_loop().call_soon(time.sleep, 1)"
    default_harness.execute_cells(kernel, block_shell)
    loop = default_harness.loop
    loop.call_later(0.2, lambda: loop.create_task(kernel.interrupt()))

    [interrupted_cell] = default_harness.execute_cells(kernel, "time.sleep(5)")
    [next_cell] = default_harness.execute_cells(kernel, "1")
    default_harness.run_async(kernel.close())

    assert (interrupted_cell.status, next_cell.status) == ("interrupted", "ok")
