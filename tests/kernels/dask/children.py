"""Requests for children on Dask, and readers of their records."""

import secrets


def on_dask(code=None, **fields):
    return {"placement": "dask", **({"code": code} if code else {}), **fields}


def build_sleep_code():
    """Return code that waits in a subprocess, and the unique command of that subprocess."""
    command = ("sleep", f"600.{secrets.randbelow(10**9)}")
    return f"import subprocess; subprocess.run({command!r})", command


def list_entries(session, child, kind):
    return [vars(entry) for entry in session.transcript(child) if entry.kind == kind]


def get_state(session, child):
    return session.collect(child, timeout=0).state
