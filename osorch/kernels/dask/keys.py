"""Finds the files with which a child could join the cluster, where code runs unconfined."""

import os
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

lazy import dask.config


def find_key_files(security: Any = None) -> list[Path]:
    """Return Dask's configuration paths, and the keys that they or `security` name."""
    with suppress(ModuleNotFoundError):
        paths = [*dask.config.paths]
        # A certificate file may also contain the key.
        for role, suffix in product(("client", "scheduler", "worker"), ("key", "cert")):
            paths.append(dask.config.get(f"distributed.comm.tls.{role}.{suffix}", None))
            paths.append(getattr(security, f"tls_{role}_{suffix}", None))
        return [Path(path).resolve() for path in paths if path and os.path.exists(path)]
    return []
