import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from osorch.client import connection


@pytest.fixture
def shell(session, shared_project, monkeypatch):
    """IPython in this process, with the magics loaded and a run of its own."""
    for name, value in shared_project.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(connection, "_shell_sessions", {})
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    instance = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    instance.run_line_magic("load_ext", "osorch")
    yield instance
    InteractiveShell.clear_instance()
