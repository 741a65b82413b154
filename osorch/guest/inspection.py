"""Runs as a cell in a kernelspec's own command, and describes what that command has started."""

import contextlib
import glob
import json
import os
import subprocess
import sys
from typing import Any


def _read_application(application: Any) -> dict[str, Any]:
    """Return the settings that the command selects, without the user's default profile."""
    has_profile = application.profile != "default" or application.extra_config_file
    config = {}
    for section, values in (application.config if has_profile else application.cli_config).items():
        for name, value in values.items() if isinstance(values, dict) else ():
            with contextlib.suppress(TypeError):
                json.dumps(value)
                config[f"{section}.{name}"] = value
    startup_directory = application.profile_dir.startup_dir if has_profile else os.devnull
    paths = sorted(glob.glob(f"{glob.escape(startup_directory)}/*"))
    startup_files = [path for path in paths if path.endswith((".py", ".ipy"))]
    return {"config": config, "startup_files": startup_files}


def write_description(path: str) -> None:
    kernel: Any = getattr(sys.modules["IPython"].get_ipython(), "kernel", None)
    status = os.stat(sys.executable)
    description = {
        "executable": sys.executable,
        "executable_id": [status.st_dev, status.st_ino],
        "flags": vars(subprocess)["_args_from_interpreter_flags"](),
        "variables": dict(os.environ),
        "is_stock": type(kernel).__module__ == "ipykernel.ipkernel",
    }
    if description["is_stock"]:
        description.update(_read_application(kernel.parent))
    with open(path, "w", encoding="utf-8") as file:
        json.dump(description, file)
