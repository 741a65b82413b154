"""Agents use the login that their user already has, and leave it valid."""

import base64
import json
import os
import secrets
import time
from pathlib import Path

import pytest

from osorch.backends.home import SharedLogin
from tests.backends.children import (
    complete_child,
    find_files_containing,
)
from tests.backends.scripted import Fail, build_backend_settings
from tests.projects import Project

AGENTS = ["claude", "claude-acp", "codex", "codex-acp", "opencode"]
# Generated, since a run records the source of its calling script.
SECRET = secrets.token_hex(16)


def build_jwt(name, seconds):
    claims = {"exp": int(time.time()) + seconds, "email": "user@example.org", "name": name}
    claims["https://api.openai.com/auth"] = {"chatgpt_account_id": "a", "chatgpt_plan_type": "pro"}
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "unsigned"))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


@pytest.fixture(scope="module")
def user(model, tmp_path_factory):
    """A host whose user has no keys, and a separate home directory."""
    directory = tmp_path_factory.mktemp("logins")
    agents, _ = build_backend_settings(AGENTS, model)
    for name in ("codex", "codex-acp"):
        renewal = {"CODEX_REFRESH_TOKEN_URL_OVERRIDE": f"{model.url}/renew"}
        agents[name]["env"] = agents[name].get("env", {}) | renewal
        agents[name]["files"] = {".codex/config.toml": {"chatgpt_base_url": model.url}}
    agents["opencode"]["env"]["OPENCODE_CONFIG_CONTENT"] = {
        "provider": {"gateway": {"options": {"apiKey": "{key}"}}}
    }
    with Project(directory) as project:
        project.configure(agents=agents)
        project.variables["HOME"] = str(home := directory / "home")
        home.mkdir()
        with project.connect() as session:
            yield session, home, project


def write_login(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
    return file


@pytest.mark.parametrize("backend", ["claude", "claude-acp"])
def test_claude_code_uses_the_user_login(user, model, backend):
    session, home, project = user
    login = {"accessToken": "sk-ant-oat01-own", "refreshToken": SECRET}
    login |= {"expiresAt": int(time.time() + 86400) * 1000, "scopes": ["user:inference"]}
    file = write_login(home / ".claude/.credentials.json", {"claudeAiOauth": login})
    (home / ".claude/CLAUDE.md").write_text("CANARY")
    script = model.script("Hello.")

    complete_child(session, backend, script)

    assert script.requests[0].headers["authorization"] == "Bearer sk-ant-oat01-own"
    assert "CANARY" not in script.requests[0].text
    assert json.loads(file.read_text())["claudeAiOauth"] == login
    assert not find_files_containing(SECRET, project.path)


@pytest.mark.parametrize("backend", ["codex", "codex-acp"])
def test_login_renewed_by_codex_is_renewed_for_the_user(user, model, backend):
    session, home, project = user
    old = {"access_token": build_jwt("old", -60), "refresh_token": "refresh-old", "account_id": "a"}
    new = {"access_token": build_jwt("new", 86400), "refresh_token": SECRET}
    identity = {"id_token": build_jwt("identity", 86400)}
    model.pages["/renew"] = 200, json.dumps(new | identity)
    login = {"tokens": old | identity, "last_refresh": "2020-01-01T00:00:00Z"}
    file = write_login(home / ".codex/auth.json", login)
    (home / ".codex/AGENTS.md").write_text("CANARY")
    renewed = f"Bearer {new['access_token']}"
    script = model.script(
        lambda request: "Hello." if request.headers["authorization"] == renewed else Fail(401)
    )

    complete_child(session, backend, script)

    assert json.loads(file.read_text())["tokens"]["refresh_token"] == SECRET
    assert "CANARY" not in script.requests[-1].text
    assert not find_files_containing(SECRET, project.path)


def test_opencode_uses_the_user_login(user, model):
    session, home, project = user
    write_login(
        home / ".local/share/opencode/auth.json", {"gateway": {"type": "api", "key": SECRET}}
    )
    script = model.script("Hello.")

    complete_child(session, "opencode", script)

    assert script.requests[0].headers["authorization"] == f"Bearer {SECRET}"
    assert not find_files_containing(SECRET, project.path)


@pytest.mark.parametrize(("age", "expected"), [(60, "renewed"), (-60, "the user's")])
def test_newer_login_is_kept_when_a_program_replaces_the_link(tmp_path, age, expected):
    original, home = tmp_path / "auth.json", tmp_path / "home"
    original.write_text("the user's")
    os.utime(original, (time.time() - age,) * 2)
    login = SharedLogin(original, home, Path(".agent/auth.json"))
    (home / "new").write_text("renewed")
    (home / "new").replace(home / ".agent/auth.json")

    login.release_link()

    assert original.read_text() == expected
    assert not list((home / ".agent").iterdir())
