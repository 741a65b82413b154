"""One scripted model and one host serve all the tests here that need no settings of their own."""

import sys
from pathlib import Path

import pytest

from tests.backends.scripted import (
    BACKENDS,
    KEY,
    build_backend_settings,
    get_program_path,
    model,  # noqa: F401
)
from tests.projects import Project

MINIMAL_COMMAND = [sys.executable, str(Path(__file__).with_name("minimal_agent.py"))]


def build_gemini_manifest(base_url, *, native_tools=False):
    """Return the manifest that docs/backends.md gives for Gemini CLI."""
    policy = """rule = [
        { toolName = "*", decision = "deny", priority = 1 },
        { toolName = "mcp_*", decision = "allow", priority = 2 },
    ]"""
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "maxAttempts": 2},
    }
    return {
        "command": "gemini --acp",
        "keys": ["GEMINI_API_KEY"],
        "base_url": base_url,
        "model": "gemini-2.5-pro",
        "families": ["gemini-*"],
        "capabilities": ["tokens"],
        "env": {
            "PATH": get_program_path(),
            "GEMINI_MODEL": "{model}",
            "GOOGLE_GEMINI_BASE_URL": "{base_url}",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
            "GEMINI_CLI_NO_RELAUNCH": "true",
        },
        "files": {".gemini/settings.json": settings}
        | ({} if native_tools else {".gemini/policies/osorch.toml": policy}),
    }


@pytest.fixture(scope="session")
def agents_project(model, tmp_path_factory, private_environment):  # noqa: F811
    agents, _ = build_backend_settings(BACKENDS, model)
    with_shell = {"acp": {"session_meta": {"claudeCode": {"options": {"tools": ["Bash"]}}}}}
    for name in ("claude", "claude-acp"):
        agents[f"{name}-shell"] = agents[name] | {"extends": "claude"} | with_shell
    shell = {".codex/config.toml": {"features": {"shell_tool": True}}}
    for name in ("codex", "codex-acp"):
        env = agents[name].get("env", {}) | {"CODEX_EXEC_SERVER_URL": None}
        agents[f"{name}-shell"] = agents[name] | {"extends": "codex", "env": env, "files": shell}
    shell_permission = {"OPENCODE_CONFIG_CONTENT": {"permission": {"bash": "ask"}}}
    env = agents["opencode"]["env"] | shell_permission
    agents["opencode-shell"] = agents["opencode"] | {"extends": "opencode", "env": env}
    wrong_key = {"extends": "claude", "acp": {"authorization": "Bearer wrong"}}
    agents["claude-toolless"] = agents["claude"] | wrong_key
    agents["gemini"] = build_gemini_manifest(model.url)
    agents["gemini-shell"] = build_gemini_manifest(model.url, native_tools=True)
    agents["minimal"] = {"command": MINIMAL_COMMAND}
    agents["minimal-large"] = {"command": [*MINIMAL_COMMAND, "large"]}
    agents["minimal-keyed"] = {
        "command": MINIMAL_COMMAND,
        "keys": ["LAB_PASS"],
        "passes": ["LAB_HEADERS"],
    }
    with Project(tmp_path_factory.mktemp("agents")) as project:
        project.configure(agents=agents, max_running=len(BACKENDS))
        yield project


@pytest.fixture
def api_keys(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, KEY)


@pytest.fixture
def session(agents_project, api_keys, tmp_path, monkeypatch):
    """A new run in the project that has every agent, with a new working directory."""
    for name, value in agents_project.variables.items():
        monkeypatch.setenv(name, value)
    directory = agents_project.path / tmp_path.name
    directory.mkdir()
    monkeypatch.chdir(directory)
    with agents_project.connect() as root:
        yield root
        if children := root.children():
            root.stop_child(children)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each adapter in turn."""
    return request.param
