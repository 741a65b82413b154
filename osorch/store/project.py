"""One project's store, opened by its host."""

from pathlib import Path

from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.contracts.errors import DamagedStore
from osorch.rules.redaction import Redactor
from osorch.store.artifacts import Artifacts
from osorch.store.database import Database
from osorch.store.objects import ObjectStore
from osorch.store.records import Documents, EventLog, Inbox, Items
from osorch.store.sessions import Sessions
from osorch.store.transcripts import Transcripts


class Store:
    def __init__(self, project: Path, install_secret: str = "") -> None:
        self.project = project
        self.install_secret = install_secret
        """Specific to this user and path, so the author of a cloned store cannot know it."""
        self.directory = project / STORE_DIRECTORY
        self.redactor = Redactor()
        was_used = any(self.directory.glob("objects/*/*"))
        self.database = Database(self.directory / "store.sqlite", was_used=was_used)
        self.objects = ObjectStore(self.directory)
        self.sessions = Sessions(self.database)
        self.artifacts = Artifacts(self.database, self.objects, self.sessions)
        self.events = EventLog(self.database)
        self.transcripts = Transcripts(self.database, self.redactor)
        self.items = Items(self.database)
        self.inbox = Inbox(self.database)
        self.documents = Documents(self.database)

    def get_workspace(self, session_id: str) -> Path:
        return self._get_session_directory("workspaces", session_id)

    def get_agent_home(self, session_id: str) -> Path:
        return self._get_session_directory("homes", session_id)

    def _get_session_directory(self, parent_name: str, session_id: str) -> Path:
        if not session_id.isidentifier():
            raise DamagedStore.from_cause(f"it has the invalid session id {session_id!r}")
        return self.directory / parent_name / session_id
