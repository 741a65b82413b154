"""Replaces the host's interpreter, and kills the host at the commit of a run's nth transition."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

from osorch.store.database import Database

project = Path(sys.argv[-1])
schedule_path = project.parent / "kill_schedule.json"
if schedule_path.exists():
    transition, after_commit = json.loads(schedule_path.read_text())
    execute_sql = Database._execute_sql

    def execute_or_kill(database, sql, arguments):
        if sql != "COMMIT" or database.fetch_value("SELECT count(*) FROM events") < transition:
            return execute_sql(database, sql, arguments)
        if after_commit:
            execute_sql(database, sql, arguments)
        schedule_path.rename(schedule_path.with_name("killed.json"))
        return os.kill(os.getpid(), signal.SIGKILL)

    Database._execute_sql = execute_or_kill

sys.argv[1:] = [str(project)]
runpy.run_module("osorch.host", run_name="__main__")
