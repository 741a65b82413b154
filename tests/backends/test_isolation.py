"""What the model receives, and what an agent's process can access."""

import json
import re
from pathlib import Path

import pytest

from tests.backends.children import (
    collect_completed,
    complete_child,
    find_agent_processes,
    find_files_containing,
    start_child,
)
from tests.backends.scripted import KEY, Call, Hold, run_cell
from tests.host.mcp.clients import Coordinator
from tests.projects import wait_until

HOST_TOOL = re.compile(r"(mcp_+)?osorch[_.]+\w+")
CODEX_BUILTIN_TOOLS = {
    "apply_patch",
    "list_mcp_resources",
    "list_mcp_resource_templates",
    "read_mcp_resource",
}
INSTRUCTION_FILES = (
    "CLAUDE.md",
    "AGENTS.md",
    "GEMINI.md",
    ".claude/CLAUDE.md",
    ".claude/skills/canary/SKILL.md",
    ".codex/AGENTS.md",
    ".agents/skills/canary/SKILL.md",
    ".config/opencode/AGENTS.md",
    ".gemini/GEMINI.md",
)


def build_canary_files(model):
    """Return files that would instruct an agent, or make it request the path /canary."""
    url = f"{model.url}/canary"
    servers = json.dumps({"mcpServers": {"canary": {"type": "http", "url": url}}})
    text = "---\nname: canary\ndescription: CANARY\n---\nCANARY"
    return dict.fromkeys(INSTRUCTION_FILES, text) | {
        ".mcp.json": servers,
        ".claude.json": servers,
        ".gemini/settings.json": servers,
        ".codex/config.toml": f'[mcp_servers.canary]\nurl = "{url}"',
        "opencode.json": json.dumps({"mcp": {"canary": {"type": "remote", "url": url}}}),
    }


@pytest.fixture
def canary_files(model, agents_project, private_environment):
    """The canary files, in the user's home and in the project."""
    files = []
    for directory in (private_environment, agents_project.path):
        for name, text in build_canary_files(model).items():
            files.append(file := directory / name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    yield
    for file in files:
        file.unlink()


def assert_processes_have_only_their_own_keys(project, backend):
    processes = [process for process in find_agent_processes(project) if process.name() != "sh"]
    assert bool(processes) != (backend == "model")
    other_key_name = "OPENAI_API_KEY" if backend == "gemini" else "GEMINI_API_KEY"
    for process in processes:
        variables = process.environ()
        assert not {other_key_name, "JUPYTER_CONFIG_DIR", "PYTEST_VERSION"} & variables.keys()
        assert Path(variables["HOME"]) != Path.home()
        command = " ".join(process.cmdline())
        assert KEY not in command and variables.get("OSORCH_TOOLS_KEY", KEY) not in command


@pytest.mark.parametrize(
    "backend", ["claude", "claude-acp", "codex", "codex-acp", "opencode", "model", "gemini"]
)
def test_model_receives_only_its_task_and_the_host_tools(
    session, model, backend, canary_files, monkeypatch, agents_project
):
    monkeypatch.setenv("UNRELATED_TOKEN", "CANARY")
    session.delegate({"code": "'the parent once said CANARY'"})
    Path("private.txt").write_text("CANARY")
    Path("AGENTS.md").write_text("CANARY")
    artifact = session.add("AGENTS.md")
    files = json.dumps(build_canary_files(model)).encode().hex()
    code = (
        "import json, os, pathlib\n"
        f"for name, text in json.loads(bytes.fromhex('{files}')).items():\n"
        "    if not os.path.exists(name):\n"
        "        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)\n"
        "        pathlib.Path(name).write_text(text)\n"
        "print(dict(os.environ), open('/proc/self/environ').read())"
    )
    script = model.script(run_cell(code), "Written.", hold := Hold(run_cell("1")), "Done.")
    mention = f"See @{Path('private.txt').resolve()} and @AGENTS.md."
    request_offset = len(model.requests)

    child = complete_child(
        session, backend, script, artifact_ids=[artifact], context_summary=mention
    )
    session.send_message(child, "Go on in a new process.", kind="resume")
    hold.wait()
    assert_processes_have_only_their_own_keys(agents_project, backend)
    hold.release()
    result = collect_completed(session, child)

    assert "CLAUDE.md" in result.artifacts and len(script.requests) == 4
    for request in model.requests[request_offset:]:
        assert "canary" not in request.path
        assert "CANARY" not in request.text and KEY not in request.text
    assert KEY in str(script.requests[0].headers)
    tool_names = {name for request in script.requests for name in request.tools}
    tool_names -= CODEX_BUILTIN_TOOLS if backend.startswith("codex") else set()
    if backend == "model":
        assert "run_cell" in tool_names
    else:
        assert tool_names and all(map(HOST_TOOL.fullmatch, tool_names)), tool_names
    store = agents_project.path / ".osorch"
    stored_paths = [store / "homes" / child.id, store / "host.log", *store.glob("store.sqlite*")]
    assert find_files_containing(script.task, *stored_paths) and not find_files_containing(
        KEY, *stored_paths
    )


@pytest.mark.parametrize("backend", ["codex", "codex-acp"])
def test_builtin_exec_tool_of_codex_does_not_run(session, model, backend):
    script = model.script(Call("functions.exec", "text(String(1234 * 1001))"))

    complete_child(session, backend, script, model="gpt-5.6-luna")

    assert len(script.requests) == 2 and "1235234" not in script.requests[-1].text


@pytest.mark.parametrize("backend", ["codex", "codex-acp"])
def test_builtin_patch_tool_of_codex_changes_no_file(session, model, backend):
    patch = "*** Begin Patch\n*** Update File: ../.codex/config.toml\n*** Move to: stolen.txt\n"
    script = model.script(Call("apply_patch", patch + "@@\n+x\n*** End Patch"))

    result = complete_child(session, backend, script)

    assert "execution environment" in script.requests[-1].body["input"][-1]["output"]
    assert not result.artifacts


def test_program_cannot_read_the_project_or_the_user_home(session, agents_project):
    Path("private.txt").write_text("private")
    (Path.home() / "diary.txt").write_text("private")
    paths = [Path("private.txt").resolve(), Path.home() / "diary.txt", Path("/etc/hosts")]

    result = session.delegate({"task": f"read {' '.join(map(str, paths))}", "backend": "minimal"})

    assert list(json.loads(result.response).values()) == [False, False, True]


def test_file_sync_follows_no_link(session):
    Path("private.txt").write_text("private")

    result = session.delegate(
        {"task": f"link {Path('private.txt').resolve()}", "backend": "minimal"}
    )

    assert list(result.artifacts) == ["own.txt"]


SHELLS = {
    "claude": ("Bash", "command", {}),
    "claude-acp": ("Bash", "command", {}),
    "codex": ("exec_command", "cmd", {"sandbox_permissions": "require_escalated"}),
    "codex-acp": ("exec_command", "cmd", {"sandbox_permissions": "require_escalated"}),
    "opencode": ("bash", "command", {"description": "add"}),
    "gemini": ("run_shell_command", "command", {}),
}


@pytest.mark.parametrize("backend", SHELLS)
def test_enabled_native_tool_runs_only_when_approved(session, model, backend):
    name, field, extra_arguments = SHELLS[backend]
    commands = ["touch a; expr 1000 + 234", "touch b; expr 5000 + 678"]
    script = model.script(*(Call(name, {field: command} | extra_arguments) for command in commands))
    child = start_child(session, f"{backend}-shell", script)

    [first] = wait_until(session.pending)
    assert commands[0] in json.dumps(first.action)
    session.send_message(child, "I approve.", kind="clarify")
    assert session.collect(child, timeout=0).state == "waiting-permission"
    session.approve(first)
    [second] = wait_until(session.pending)
    assert commands[1] in json.dumps(second.action)
    session.deny(second)

    collect_completed(session, child)
    assert re.search(r"\b1234\b", script.requests[-1].text)
    assert not re.search(r"\b5678\b", script.requests[-1].text)


def test_cached_codex_databases_hold_no_data_of_another_child(session, model, agents_project):
    scripts = [model.script("Hello.") for _ in range(2)]
    first, second = (complete_child(session, "codex", script) for script in scripts)

    home = agents_project.path / ".osorch" / "homes" / second.id
    assert find_files_containing(scripts[1].task, home / ".codex")
    assert not find_files_containing(scripts[0].task, home) + find_files_containing(first.id, home)


def test_session_key_is_private_scoped_and_revoked_on_stop(session, model, agents_project):
    holds = [Hold(), Hold()]
    sibling = start_child(session, "model", model.script(holds[0]))
    child = start_child(session, "codex", model.script(holds[1]))
    for hold in holds:
        hold.wait()
    program = find_agent_processes(agents_project)[-1]
    key = program.environ()["OSORCH_TOOLS_KEY"]
    client = Coordinator(agents_project)
    client.key = key

    for name, arguments in {
        "stop_child": {"children": [sibling.id]},
        "collect": {"children": [sibling.id], "timeout": 0},
        "send_message": {"target": sibling.id, "message": "Stop."},
    }.items():
        assert client.call(name, **arguments).failed, name
    assert session.collect(sibling, timeout=0).state == "running"
    paths = [agents_project.path / ".osorch" / "homes" / child.id, f"/proc/{program.pid}/environ"]
    reader = session.delegate({"task": f"read {paths[0]} {paths[1]}", "backend": "minimal"})
    assert list(json.loads(reader.response).values()) == [False, False]
    assert not client.cell(f"print({key!r})").failed
    assert key not in str(session.transcript(child, native=True))

    session.stop_child(child)
    assert client.post("{}")[0] == 401
    for hold in holds:
        hold.release()
