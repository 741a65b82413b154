"""Real Dask clusters: on loopback, or with every member in a network namespace of its own."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.projects import is_alive, wait_until
from tests.tools import require

_PYTHON = sys.executable
ROLES = ("CLIENT", "SCHEDULER", "WORKER")


def create_tls_keys(directory):
    """Create a self-signed certificate, and return the variables that make Dask require it."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    command = [require(shutil.which("openssl"), "openssl"), "req", "-x509", "-nodes", "-days", "2"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", "/CN=dask"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    shutil.copy(certificate, directory / "authority.pem")
    tls = {f"{role}__KEY": key for role in ROLES} | {f"{role}__CERT": certificate for role in ROLES}
    tls["CA_FILE"] = directory / "authority.pem"
    variables = {f"DASK_DISTRIBUTED__COMM__TLS__{name}": str(path) for name, path in tls.items()}
    return variables | {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"}


class DaskCluster(ExitStack):
    """A scheduler on loopback, which workers are added to."""

    def __init__(self, directory, variables=None):
        super().__init__()
        self.directory, self.variables = directory, variables or {}
        self.file = directory / "scheduler.json"
        self.protocol = "tls" if any("__TLS__" in name for name in self.variables) else "tcp"
        self.workers = {}

    def __enter__(self):
        with ExitStack() as undo:
            undo.callback(self.close)
            self.start_scheduler()
            undo.pop_all()
        return self

    def prepare_member(self, name):
        """Return the command prefix and the IP address for the member `name`."""
        return [], "127.0.0.1"

    def start_process(self, name, command, variables=None):
        with (self.directory / f"{name}.log").open("w") as log:
            process = psutil.Popen(
                list(map(str, command)),
                env=os.environ | self.variables | (variables or {}),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(lambda: is_alive(process) and process.kill())
        return process

    def _start_member(self, name, module, options, variables=None):
        prefix, host = self.prepare_member(name)
        command = [*prefix, _PYTHON, "-m", f"distributed.cli.{module}", *options]
        command += ["--host", host, "--protocol", self.protocol]
        command += ["--no-dashboard", "--dashboard-address", f"{host}:0"]
        return self.start_process(name, command, variables)

    def start_scheduler(self):
        self.file.unlink(missing_ok=True)
        options = ["--port", 0, "--scheduler-file", self.file]
        self.scheduler = self._start_member("scheduler", "dask_scheduler", options)

        def read_address():
            assert is_alive(self.scheduler), (self.directory / "scheduler.log").read_text()
            with suppress(FileNotFoundError, ValueError):
                return json.loads(self.file.read_text())["address"]

        self.address = wait_until(read_address)

    def add_workers(self, *names, threads=2, resources=None, variables=None):
        for name in names:
            options = [self.address, "--no-nanny", "--nthreads", threads, "--name", name]
            options += ["--local-directory", self.directory / name]
            options += ["--resources", resources] if resources else []
            self.workers[name] = self._start_member(name, "dask_worker", options, variables)
        for name in names:
            wait_until(lambda name=name: self._has_joined(name))

    def _has_joined(self, name):
        log = (self.directory / f"{name}.log").read_text()
        assert is_alive(self.workers[name]), log
        return "Registered to" in log

    def list_processes(self, *command, on=None):
        """Return the workers' descendants, or only those that run `command`."""
        processes = []
        for worker in [self.workers[on]] if on else self.workers.values():
            for process in worker.children(recursive=True) if is_alive(worker) else ():
                with suppress(psutil.NoSuchProcess):
                    processes += [process] * (not command or process.cmdline() == list(command))
        return processes

    def kill_worker(self, name):
        """`kill -9` a worker, and return the processes that it had started."""
        descendants = self.list_processes(on=name)
        self.workers[name].kill()
        self.workers.pop(name).wait()
        return descendants


class Network(DaskCluster):
    """Members that share nothing but a bridge, which leads nowhere else.

    The bridge is in a namespace too, where `start_host` puts a project's host. A worker sees an
    empty private directory instead of the cluster's, so put the project there.
    """

    def __init__(self, directory):
        super().__init__(directory)
        self._holders = {}

    def _create_namespace(self, name):
        require(shutil.which("ip"), "iproute2")
        require(os.geteuid() == 0 and shutil.which("unshare"), "unshare, run as root,")
        holder = self.start_process(
            f"{name}-namespace", ["unshare", "--net", "--mount", "sleep", 3600]
        )
        wait_until(lambda: holder.name() == "sleep")
        self._holders[name] = holder
        self._run_in_namespace(name, "ip link set lo up")
        return f"10.99.0.{len(self._holders)}"

    def _build_nsenter_prefix(self, name):
        return ["nsenter", "--net", "--mount", "--target", str(self._holders[name].pid)]

    def _run_in_namespace(self, name, script, *arguments):
        subprocess.run(
            [*self._build_nsenter_prefix(name), "sh", "-ec", script, "sh", *arguments], check=True
        )

    def prepare_member(self, name):
        if not self._holders:
            hub_address = self._create_namespace("hub")
            self._run_in_namespace(
                "hub", f"ip link add hub type bridge; ip address add {hub_address}/24 dev hub"
            )
            self._run_in_namespace("hub", "ip link set hub up")
        address = self._create_namespace(name)
        pair = f"ip link add {name} type veth peer name wire netns {self._holders[name].pid}"
        self._run_in_namespace("hub", f"{pair}; ip link set {name} master hub up")
        self._run_in_namespace(name, f"ip address add {address}/24 dev wire; ip link set wire up")
        if name != "scheduler":
            self._run_in_namespace(name, 'mount -t tmpfs private "$1"', self.directory)
        return self._build_nsenter_prefix(name), address

    def at_hub(self):
        return ["nsenter", "--net", "--target", str(self._holders["hub"].pid)]

    def start_host(self, project):
        command = [*self.at_hub(), _PYTHON, "-m", "osorch.host", project.path]
        self.start_process("host", command, project.variables)
        wait_until(project.find_host)

    def limit_disk(self, name, size):
        self._run_in_namespace(name, f'mount -o remount,size={size} "$1"', self.directory)

    def has_path(self, name, path):
        return Path(f"/proc/{self._holders[name].pid}/root{path}").exists()

    def count_received_bytes(self, name):
        lines = Path(f"/proc/{self._holders[name].pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[0]) for line in lines if "wire:" in line)
