"""Scientific workloads run in the sandbox, and their shared memory is private to the kernel."""

import ctypes
import os
import resource
import secrets
import subprocess
from multiprocessing import shared_memory
from pathlib import Path

import pytest

from osorch.contracts.execution import Resources

WORKLOADS = {
    "a spawned pool": """
import multiprocessing as mp
with mp.get_context('spawn').Pool(1) as pool: done = pool.apply(abs, [-42])
done""",
    "executors": """
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
with ThreadPoolExecutor(8) as threads, ProcessPoolExecutor(2) as processes:
    done = processes.submit(sum, list(threads.map(abs, [-40, -2]))).result()
done""",
    "shared memory": """
import multiprocessing as mp
from multiprocessing.shared_memory import SharedMemory
block, count = SharedMemory(create=True, size=8), mp.Value('i')
def fill(): same = SharedMemory(block.name); same.buf[0] = 40; count.value = 2
worker = mp.Process(target=fill); worker.start(); worker.join(); block.unlink()
block.buf[0] + count.value""",
    "the shell": """
!echo 40 > a && mv a b && ln b c && rm b && tar czf c.tgz c && rm c && tar xzf c.tgz
lines = !cat c
int(lines[0]) + 2""",
    "a cache under HOME": """
import os, pathlib, sqlite3
cache = pathlib.Path('~/.cache/tool').expanduser(); cache.mkdir(parents=True)
database = sqlite3.connect(cache / 'index'); database.execute('PRAGMA journal_mode = WAL')
database.execute('CREATE TABLE t AS SELECT 42').execute('SELECT * FROM t').fetchone()[0]""",
    "matplotlib": """
import matplotlib.pyplot as plt
plt.figure(figsize=(0.42, 1), dpi=100).text(0, 0, 'é $x^2$'); plt.savefig('f.png')
plt.imread('f.png').shape[1]""",
    "scikit-learn": """
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_predict
x = [[n] for n in range(22)]
round(cross_val_predict(LinearRegression(), x, range(0, 44, 2), cv=2, n_jobs=2)[-1])""",
}


@pytest.mark.parametrize("mode", ["namespaces", "landlock"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_common_workloads_succeed(get_harness, mode, workload):
    assert get_harness(mode).run_cells(WORKLOADS[workload]).value == 42


def test_a_file_in_dev_shm_is_private_or_rejected_with_a_hint(harness):
    path = Path("/dev/shm", f"osorch-test-{secrets.token_hex(8)}")

    result = harness.run_cells(f"open({str(path)!r}, 'w').write('abc')")

    assert not path.exists()
    assert result.value == 3 if harness.mode == "namespaces" else "TMPDIR" in result.error


def test_shared_memory_of_the_user_or_a_sibling_is_inaccessible(harness):
    attach = "from multiprocessing.shared_memory import SharedMemory\nblock = SharedMemory({})"
    user_resource = shared_memory.SharedMemory(create=True, size=8)
    sibling, name = harness.start_kernel(), f"osorch-test-{secrets.token_hex(8)}"
    try:
        [cell] = harness.execute_cells(sibling, attach.format(f"{name!r}, True, 8"))

        assert cell.status == "ok" and not Path("/dev/shm", name).exists()
        assert "FileNotFoundError" in harness.run_cells(attach.format(repr(name))).error
        assert (
            "FileNotFoundError" in harness.run_cells(attach.format(repr(user_resource.name))).error
        )
        for source in ("open({!r})", "import os; os.remove({!r})"):
            assert harness.run_cells(source.format(f"/dev/shm/{user_resource.name}")).error
    finally:
        harness.run_async(sibling.close())
        user_resource.unlink()


def test_the_users_system_v_segment_is_inaccessible(harness):
    libc = ctypes.CDLL(None)
    segment = libc.shmget(0, 8, 0o600)
    assert segment >= 0
    try:
        assert (
            harness.run_cells(f"import ctypes; ctypes.CDLL(None).shmat({segment}, 0, 0)").value
            == -1
        )
    finally:
        libc.shmctl(segment, 0, None)


def test_shared_memory_counts_against_the_limit(harness):
    source = """
import _posixshmem, os, time
file = _posixshmem.shm_open('/block', os.O_CREAT | os.O_RDWR)
os.posix_fallocate(file, 0, 400 << 20); time.sleep(60)"""

    assert "memory" in harness.run_cells(source, resources=Resources(memory="300MiB")).error


def test_prlimit_applies_only_to_the_kernels_descendants(harness):
    limit = "import resource; resource.prlimit({}, resource.RLIMIT_NOFILE, (7, 7)); 1"
    child_pid = "__import__('subprocess').Popen(['sleep', '60']).pid"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as user_resource:
        assert harness.run_cells(limit.format(user_resource.pid)).error
        assert resource.prlimit(user_resource.pid, resource.RLIMIT_NOFILE) != (7, 7)
    assert harness.run_cells(limit.format(child_pid)).value == 1


def test_the_users_terminal_is_inaccessible(harness):
    controller, terminal = os.openpty()
    try:
        assert harness.run_cells(f"open({os.ttyname(terminal)!r})").error
    finally:
        os.close(controller)
        os.close(terminal)


def test_no_descriptor_of_the_host_is_inherited(harness):
    source = """
import glob, os
[os.readlink(path) for path in glob.glob('/proc/self/fd/*') if os.path.exists(path)]"""

    files = {name for name in harness.run_cells(source).value if name.startswith("/")}

    assert files <= {os.devnull, "/dev/urandom"}
