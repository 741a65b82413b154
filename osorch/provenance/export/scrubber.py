"""Removes secrets, this machine's paths and the user's name from exported text."""

import getpass
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import osorch
from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.contracts.execution import CallerEnvironment
from osorch.contracts.manifest import Manifest
from osorch.contracts.steps import AuthoredStep, CellStep, TextStep
from osorch.rules.redaction import MASK, mask_assigned_secrets

_SYSTEM_DIRECTORY = re.compile(r"/[^/]*|/usr(/local)?(/s?bin)?")
# These identify no person, and are ordinary words too.
_COMMON_USERS = frozenset({"root", "user", "admin", "jovyan", "ubuntu", "runner", "test", "data"})
_WHITESPACE_ESCAPE = re.compile(r"\\[nrt]")
_QUOTED_PATH = re.compile(r"""(?<=["'=])/(?:[^/"'\n]{1,255}/)+""")
_CAVEAT = (
    "A secret or an absolute path was taken out of its code or parameters, "
    "so a replay may not do the same."
)


class Scrubber:
    def __init__(
        self, redact: Callable[[str], str], project: Path, callers: Iterable[CallerEnvironment]
    ) -> None:
        self.redact = redact
        aliases = {str(Path.home()): "~", str(Path(osorch.__file__).parent): "<packages>/osorch"}
        for caller in callers:
            search_path = caller.variables.get("PATH", "").split(os.pathsep)
            aliases |= dict.fromkeys(caller.sys_path, "<packages>")
            aliases |= dict.fromkeys(search_path, "<programs>")
            aliases[str(Path(caller.python).parent.parent)] = "<environment>"
            if not Path(caller.directory).is_relative_to(project):
                aliases[caller.directory] = "<project>"
        self._aliases = {
            path: alias
            for path, alias in aliases.items()
            if path.startswith("/") and not _SYSTEM_DIRECTORY.fullmatch(path)
        } | ({str(project): "<project>"} if project.name else {})
        aliased = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True)))
        workspace = re.escape(f"{project / STORE_DIRECTORY}/workspaces/") + r"\w+"
        self._path_pattern = re.compile(
            rf"(?=/)(?:(?<![\w.])|(?<=\dm)|(?<=\[m))(?:(?P<workspace>{workspace})|(?P<aliased>{aliased})(?![\w-])"
            r"|(?P<home>/(?:home|Users)/[\w.@-]+)|/tmp/(?=ipykernel_\d))"
        )
        self._user_pattern: re.Pattern[str] | None = None
        with suppress(KeyError, OSError):
            if len(name := getpass.getuser()) > 2 and name not in _COMMON_USERS:
                self._user_pattern = re.compile(rf"(?<![\w/+]){re.escape(name)}(?![\w/+])")

    def scrub_code(self, text: str) -> str:
        """Scrub text that a replay uses. The user's name stays, because it may be data."""
        text = self.redact(text)
        return self._path_pattern.sub(self._replace_path, text) if "/" in text else text

    def _replace_path(self, match: re.Match[str]) -> str:
        if match["aliased"]:
            return self._aliases[match["aliased"]]
        return "." if match["workspace"] else "~" if match["home"] else ""

    def _scrub_text(self, text: str) -> str:
        text = self.scrub_code(text)
        return self._user_pattern.sub("<user>", text) if self._user_pattern else text

    def scrub_data(self, value: Any, scrub: Callable[[str], str] | None = None) -> Any:
        """Apply `scrub`, by default `scrub_code`, to each string of a JSON value."""
        if isinstance(value, str):
            return (scrub or self.scrub_code)(value)
        if isinstance(value, list):
            return [self.scrub_data(item, scrub) for item in value]
        if isinstance(value, dict):
            images = ("image/png", "image/jpeg")
            return {
                self.scrub_code(key): item if key in images else self.scrub_data(item, scrub)
                for key, item in value.items()
            }
        return value

    def scrub_prose(self, value: Any) -> Any:
        """Scrub a JSON value that no replay uses, so the user's name is removed too."""
        return self.scrub_data(value, self._scrub_text)

    def scrub_notebook(self, text: str) -> str:
        if _is_clean_json(text, self._scrub_text):
            return text
        notebook = self.scrub_data(json.loads(text))
        for cell in notebook["cells"]:
            for output in cell.get("outputs", ()):
                for key in output.keys() & {"text", "data", "evalue", "traceback"}:
                    output[key] = self.scrub_prose(output[key])
            if cell["cell_type"] == "markdown":
                cell["source"] = self.scrub_prose(cell["source"])
        return json.dumps(notebook, ensure_ascii=False)

    def scrub_manifest(self, manifest: Manifest) -> Manifest:
        """Scrub the prose fields in place, and then every string of the manifest as code."""
        root = manifest.root
        root.name = manifest.name = self._scrub_text(os.path.basename(root.name) or root.name)
        for session in manifest.sessions:
            steps = [s for s in session.steps if isinstance(s, CellStep | TextStep | AuthoredStep)]
            texts = [*(step.source for step in steps), json.dumps(session.parameters)]
            if session is root:
                for step in steps:  # They are only displayed, so a false positive does no harm.
                    masked = mask_assigned_secrets(self._scrub_text(step.source))
                    step.source = _QUOTED_PATH.sub("…/", masked)
            elif any(map(self._changes_meaning, texts)):
                session.caveats.append(_CAVEAT)
            session.caveats = list(dict.fromkeys(session.caveats))
            session.task = self.scrub_prose(session.task)
            session.context_summary = self.scrub_prose(session.context_summary)
            session.agent_profile = self.scrub_prose(session.agent_profile)
            session.response = self.scrub_prose(session.response)
            session.error = self.scrub_prose(session.error)
            session.warnings = self.scrub_prose(session.warnings)
        for approval in manifest.approvals:
            # The rest of an action may be code, which must stay as it was approved.
            for key in approval.action.keys() & {"task", "context_summary", "question"}:
                approval.action[key] = self.scrub_prose(approval.action[key])
            approval.title, approval.answer = self.scrub_prose([approval.title, approval.answer])
            if approval.session_id == root.id:
                approval.session_name = root.name
        if _is_clean_json(text := manifest.model_dump_json(), self.scrub_code):
            return manifest
        return Manifest.model_validate(self.scrub_data(json.loads(text)))

    def _changes_meaning(self, text: str) -> bool:
        paths = (match for match in self._path_pattern.finditer(text) if not match["workspace"])
        return any(paths) or MASK in self.redact(text)

    def has_local_path(self, text: str) -> bool:
        return any(path in text for path in self._aliases)


def _is_clean_json(text: str, scrub: Callable[[str], str]) -> bool:
    # In JSON, a path that starts a line would follow the "n" of its escape.
    return scrub(spaced := _WHITESPACE_ESCAPE.sub(" ", text)) == spaced
