"""Manifests, discovery and the classification of failures, with no program started."""

import sys
import tomllib
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osorch.backends.backend import agent_backends
from osorch.backends.home import write_settings
from osorch.backends.launch import fill_placeholders, find_installation
from osorch.backends.model_access import add_api_version, strip_api_version
from osorch.backends.run import classify_failure
from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import BackendError, FieldError
from osorch.contracts.execution import CallerEnvironment
from osorch.host.config import parse_settings
from osorch.rules.routing import select_route

CALLER = CallerEnvironment(python=sys.executable, directory="/")


def discover_adapters(name, agents=None, **credentials):
    backends = agent_backends(SimpleNamespace(agents=agents or {}))
    descriptors = [
        backend.discover(CALLER, credentials) for backend in backends if backend.name == name
    ]
    return sorted(descriptors, key=lambda descriptor: descriptor.priority)


def test_agent_that_is_not_ready_reports_installation_hints(monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setitem(sys.modules, "openai_codex", None)

    native, acp = discover_adapters("codex")

    assert "pip install 'osorch[codex]'" in native.problem
    assert "npm install -g @agentclientprotocol/codex-acp" in acp.problem
    assert "OPENAI_API_KEY" in acp.problem and "codex login" in acp.problem


def test_native_adapter_is_preferred_unless_adapter_or_command_is_set():
    def list_adapters(**settings):
        return [
            descriptor.adapter for descriptor in discover_adapters("claude", {"claude": settings})
        ]

    assert list_adapters() == ["native", "acp"]
    assert list_adapters(adapter="acp") == list_adapters(command="my-claude --acp") == ["acp"]


@pytest.mark.parametrize(
    ("settings", "credentials", "is_ready"),
    [
        ({}, {}, False),
        ({}, {"ANTHROPIC_API_KEY": " \n"}, False),
        ({}, {"ANTHROPIC_API_KEY": "key"}, True),
        ({"env": {"ANTHROPIC_API_KEY": "key"}}, {}, True),
        ({"base_url": "http://localhost:11434"}, {}, True),
        ({"keys": []}, {}, True),
    ],
)
def test_agent_is_ready_with_a_key_or_a_base_url(settings, credentials, is_ready):
    native, _ = discover_adapters("claude", {"claude": settings}, **credentials)

    assert (native.problem is None) == is_ready


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give the `command`"),
        ({"comand": "x"}, "comand: No such field. Did you mean 'command'?"),
        ({"command": "x 'y"}, "command: No closing quotation"),
        ({"command": "x", "models": "one"}, "models: Input should be a valid list"),
        ({"command": "x", "base_url": "localhost:80"}, "base_url: give an absolute URL"),
        ({"command": "x", "files": {"../.bashrc": ""}}, "relative to the home directory"),
        ({"command": "x", "adapter": "native"}, "adapter: it has acp, not native"),
        ({"command": "x", "when": {"rain": {}}}, "when: give a table for any of key"),
        ({"command": "x", "when": {"key": {"evn": {}}}}, "evn: No such field"),
        ({"extends": "gemini"}, "extends: name one of claude"),
        ({"extends": "model", "provider": "mine"}, "provider: name one of anthropic, openai"),
    ],
)
def test_invalid_manifest_names_its_field_and_affects_no_other_agent(settings, message):
    [descriptor] = discover_adapters("mine", {"mine": settings})

    assert "Osorch.agents.mine" in descriptor.problem and message in descriptor.problem
    assert discover_adapters("model", {"mine": settings}, OPENAI_API_KEY="key")[0].problem is None


@pytest.mark.parametrize("url", ["http://a:1", "http://a:1/", "http://a:1/v1", "http://a:1/v1/"])
def test_base_url_works_with_or_without_its_version(url):
    assert (strip_api_version(url), add_api_version(url)) == ("http://a:1", "http://a:1/v1")


@given(st.text(st.characters(codec="utf-8")) | st.just("{key}"))
def test_model_name_is_escaped_in_toml_settings(tmp_path_factory, name):
    home = tmp_path_factory.getbasetemp()
    template = {"model": "{model}", "models": {"{model}": {"effort": "{effort}", "on": True}}}

    write_settings(
        home,
        "c.toml",
        fill_placeholders(template, {"model": name, "effort": None, "key": "secret"}),
    )

    written = tomllib.loads((home / "c.toml").read_bytes().decode())
    assert written == {"model": name, "models": {name: {"on": True}}}


def test_settings_are_never_written_through_a_link(tmp_path):
    home, outside = tmp_path / "home", tmp_path / "outside"
    home.mkdir()
    outside.mkdir()
    (home / ".agent").symlink_to(outside)
    (home / "file").symlink_to(outside / "file")

    write_settings(home, "file", "text")
    with pytest.raises(BackendError, match="links out"):
        write_settings(home, ".agent/file", "text")

    assert not list(outside.iterdir())


def test_program_in_the_user_bin_directory_does_not_expose_the_home(private_environment):
    for directory in ("bin", "lib"):
        (private_environment / directory).mkdir(exist_ok=True)
    (script := private_environment / "bin" / "agent").write_text("#!/bin/sh\n")

    assert find_installation(script) == script


def test_version_manager_shim_can_read_its_versions(tmp_path):
    (tmp_path / "shims").mkdir()
    (shim := tmp_path / "shims" / "python3").write_text("#!/usr/bin/env bash\n")

    assert find_installation(shim) == tmp_path


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("unexpected status 401 Unauthorized, url: http://127.0.0.1:429/v1", "auth"),
        ("exceeded retry limit, last status: 429 Too Many Requests", "rate_limit"),
        ("You've hit your usage limit.", "rate_limit"),
        ("Cannot connect to API: ECONNREFUSED", "server"),
        ("API Error: 529 Overloaded", "server"),
        ('{"error": {"type": "invalid_request_error", "message": "no"}}', "bad_request"),
        ("read 401 rows and stopped", "backend"),
    ],
)
def test_failure_is_classified_by_status_or_else_by_message(text, kind):
    assert classify_failure(text) == kind


BOTH_KEYS = {"ANTHROPIC_API_KEY": "key", "OPENAI_API_KEY": "key"}
LOCAL = {"model": {"base_url": "http://localhost:11434"}}


def route_request(agents, credentials, **fields):
    # Any program will do for OpenCode, as none is started.
    settings = parse_settings({"agents": {"opencode": {"command": [sys.executable]}} | agents})
    descriptors = [backend.discover(CALLER, credentials) for backend in agent_backends(settings)]
    return select_route(
        DelegateRequest(task="t", **fields),
        None,
        settings,
        lambda name: [descriptor for descriptor in descriptors if name in (None, descriptor.name)],
    )


@pytest.mark.parametrize(
    ("agents", "pinned", "expected"),
    [
        ({}, "sonnet", "claude"),
        ({}, "gpt-5.5", "codex"),
        ({}, "anthropic/claude-sonnet-4-6", "opencode"),
        ({}, "unheard-of", "claude"),
        (LOCAL, "qwen3:32b", "model"),
        (LOCAL, "gpt-oss:20b", "model"),
        (LOCAL, "claude-opus-4-6", "claude"),
    ],
)
def test_request_with_only_a_model_is_routed_by_its_family(agents, pinned, expected):
    assert route_request(agents, BOTH_KEYS, model=pinned).backend == expected


@pytest.mark.parametrize(
    ("agents", "fields", "message"),
    [(LOCAL, {}, "name the `model`"), ({}, {"reasoning_effort": "extreme"}, "it has low")],
)
def test_request_that_the_model_backend_cannot_send_is_rejected(agents, fields, message):
    with pytest.raises(FieldError, match=message):
        route_request(agents, BOTH_KEYS, backend="model", **fields)


def test_backends_are_listed_in_order_of_priority():
    names = [backend.name for backend in agent_backends(SimpleNamespace(agents={}))]

    assert list(dict.fromkeys(names)) == ["claude", "codex", "opencode", "model"]
