"""Starts and inspects agent children."""

import subprocess
from contextlib import suppress

import psutil

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


def start_child(session, backend, script, **fields):
    return session.delegate({"task": script.task, "backend": backend} | fields, wait=False)


def collect_completed(session, child):
    result = session.collect(child, timeout=120)
    assert result.status == "completed", result.error
    return result


def complete_child(session, backend, script, **fields):
    return collect_completed(session, start_child(session, backend, script, **fields))


def find_agent_processes(project):
    """Return the host's descendants that are in an agent's working directory."""
    processes = []
    for process in project.find_host().children(recursive=True):
        with suppress(psutil.Error):
            if process.cwd().endswith("/desk"):
                processes.append(process)
    return processes


def find_files_containing(text, *paths):
    """Links are not followed."""
    process = subprocess.run(["grep", "-rlsF", text, *paths], capture_output=True, text=True)
    return process.stdout.splitlines()
