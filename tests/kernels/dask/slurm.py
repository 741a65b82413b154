"""The manual's TLS and Slurm recipes, as printed. `.ci/compatibility` runs this.

Mocks of `sbatch` and `scancel` run each job on this machine, on loopback.
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import ROOT, parse_markdown
from tests.kernels.dask.children import list_entries, on_dask
from tests.projects import wait_until

PROGRAMS = {
    "sbatch": 'setsid bash -c "$(cat "$1")" >>~/jobs.log 2>&1 </dev/null & echo "Submitted job $!"',
    "scancel": 'kill -- "-$1"',
}


def find_example(substring):
    blocks = (token for token in parse_markdown(ROOT / "docs" / "dask.md") if token.type == "fence")
    [text] = (block.content for block in blocks if substring in block.content)
    return text


def test_children_run_in_jobs_that_start_on_demand_behind_tls(project, tmp_path, monkeypatch):
    home = Path.home()
    subprocess.run(["bash", "-ec", find_example("openssl")], check=True)
    settings = find_example("require-encryption").replace("/home/USER", str(home))
    (home / ".config" / "dask" / "tls.yaml").write_text(settings)
    for name, script in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    site = {"TMPDIR": str(tmp_path), "DASK_JOBQUEUE__SLURM__INTERFACE": "lo"}
    recipe = find_example("SLURMCluster") + "import sys; sys.stdin.read(); cluster.close()"
    project.configure(dask_scheduler="~/dask-scheduler.json")

    with subprocess.Popen(
        [sys.executable, "-c", recipe], env=os.environ | site, stdin=subprocess.PIPE
    ):
        file = home / "dask-scheduler.json"
        wait_until(lambda: file.exists() and "tls://" in file.read_text())
        assert not (home / "jobs.log").exists()
        session = project.connect()
        resources = {"cpus": 2, "memory": "2GB"}
        results = session.delegate([on_dask(f"{n} * 2", resources=resources) for n in range(3)])

    assert [result.value for result in results] == [0, 2, 4]
    assert list_entries(session, results[0], "kernel")[0]["data"]["placement"] == "dask"
