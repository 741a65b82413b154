"""The application that the Jupyter server loads."""

import os
import sys
from pathlib import Path

from jupyter_server.extension.application import ExtensionApp

from osorch.contracts.discovery import HOST_PYTHON_VARIABLE, SERVER_ROOT_VARIABLE
from osorch.extension.handlers import ROUTES, WATCHER_SETTING
from osorch.extension.host_watcher import HostWatcher


class OsorchExtension(ExtensionApp):
    name = "osorch"
    handlers = ROUTES

    def initialize_settings(self) -> None:
        assert self.serverapp
        if "Osorch" in self.serverapp.cli_config:
            self.log.error(
                "osorch does not read --Osorch options from the command line. Move them to "
                "jupyter_osorch_config.json."
            )
        root = Path(self.serverapp.root_dir).resolve()
        os.environ.setdefault(HOST_PYTHON_VARIABLE, sys.executable)
        os.environ[SERVER_ROOT_VARIABLE] = str(root)
        activity_times = self.serverapp.web_app.settings["last_activity_times"]
        self._watcher = watcher = HostWatcher(root, activity_times, self.log)
        self.settings[WATCHER_SETTING] = watcher
        self.serverapp.io_loop.add_callback(watcher.start_polling)

    def current_activity(self) -> list[Path] | None:
        return self._watcher.busy_projects or None

    async def stop_extension(self) -> None:
        """The hosts keep running, because a run outlives the server."""
        await self._watcher.tasks.cancel_tasks()
