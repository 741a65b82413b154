"""A faulty child fails with its cause, and its sibling and the host are unaffected."""

import os
import signal
import subprocess
import sys

import pytest

import osorch
from osorch.guest.usage import MAX_PROCESSES
from tests.projects import is_alive, wait_until

SIBLING_REQUEST = {"code": "import time; time.sleep(0.2); 42"}
MANY_FILES_CODE = "import os; os.mkdir('d')\nfor n in range(12_000): open(f'd/{n}', 'w').close()"
# Without a limit, this starts 4,095 small processes.
FORK_CODE = """
import subprocess
script = 'f() { [ $1 = 0 ] || { f $(($1-1)) & f $(($1-1)) & }; exec sleep 100; }; f 11'
subprocess.run(['sh', '-c', script])"""
SLEEP_CODE = "import subprocess; subprocess.run(['sleep', '623'])"


@pytest.mark.parametrize(
    ("faulty_request", "cause"),
    [
        ({"code": "while True: pass", "budget": {"seconds": 0.5}}, "seconds"),
        ({"code": FORK_CODE}, f"{MAX_PROCESSES}"),
        ({"code": "import getpass; getpass.getpass()"}, "Nobody can type"),
        ({"code": "def f(): f()\nf()"}, "RecursionError"),
        ({"code": "import ctypes; ctypes.string_at(0)"}, "SIGSEGV"),
        ({"code": "import os; os._exit(3)"}, "3"),
        ({"code": "import sys; sys.exit(2)"}, "SystemExit"),
        ({"code": "input()"}, "input"),
        (
            {
                "code": "x = []\nwhile True: x.append(bytearray(b'x' * 10**7))",
                "resources": {"memory": "200MiB"},
            },
            "memory",
        ),
        ({"code": MANY_FILES_CODE}, "Name their directory in `outputs`"),
    ],
)
def test_faulty_child_fails_with_its_cause_and_does_not_affect_its_sibling(
    confined_project, confined_session, faulty_request, cause
):
    host = confined_project.find_host()

    faulty, sibling = confined_session.delegate([faulty_request, SIBLING_REQUEST])

    assert faulty.status == "failed" and cause in faulty.error
    assert (sibling.structured_output, confined_project.find_host()) == (42, host)
    assert not confined_project.find_processes("sleep", "100")


def test_background_processes_and_threads_end_with_a_completed_child(
    confined_project, confined_session
):
    code = """
import subprocess, threading, time
subprocess.Popen('setsid nohup sleep 627 &', shell=True).wait()
threading.Thread(target=time.sleep, args=[600]).start()
__import__('osorch').connect().messages(None)
42"""
    child = confined_session.delegate({"code": code}, wait=False)
    [process] = wait_until(lambda: confined_project.find_processes("sleep", "627"))

    confined_session.send_message(child, "go on")

    assert confined_session.collect(child).structured_output == 42 and not is_alive(process)


@pytest.mark.parametrize(
    ("target", "distance"), [("kernel", 1), ("sandbox parent", 2), ("template", 3)]
)
def test_killed_process_affects_at_most_its_own_child(
    confined_project, confined_session, target, distance
):
    child = confined_session.delegate({"code": SLEEP_CODE}, wait=False)
    [process] = wait_until(lambda: confined_project.find_processes("sleep", "623"))

    process.parents()[distance - 1].kill()

    assert confined_session.delegate(SIBLING_REQUEST).structured_output == 42
    if target == "template":
        process.kill()
        assert confined_session.collect(child).status == "completed"
    else:
        assert confined_session.collect(child).failure == "kernel_died"
        wait_until(lambda: not is_alive(process), 20)


def test_children_of_a_killed_client_finish_and_can_be_collected(shared_project):
    code = "import osorch; osorch.connect().messages(None)[0].text"
    script = f"import osorch; s = osorch.connect(); print(s.id); s.delegate({{'code': {code!r}}})"
    options = {"cwd": shared_project.path, "env": os.environ | shared_project.variables}
    command = [sys.executable, "-uc", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as client:
        session = shared_project.connect(session_id=client.stdout.readline().strip())
        [child] = wait_until(session.children)
        client.send_signal(signal.SIGKILL)

    session.send_message(child, "still here")

    assert session.collect(child).structured_output == "still here"


def test_declared_output_directory_is_one_artifact(session):
    result = session.delegate({"code": MANY_FILES_CODE.replace("12_000", "1000"), "outputs": ["d"]})

    assert len(list(result.artifacts["d"].load().iterdir())) == 1000


def test_excessive_directory_depth_fails_the_child_and_gc_removes_it(shared_project):
    session = shared_project.connect()  # The `session` fixture requires its run to remain.
    code = "import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')"

    result = session.delegate({"code": code})
    session.call("remove_run", root_id=session.id)
    session.call("gc")

    assert "nest over 100 deep" in result.error
    assert not (session.project / ".osorch/workspaces" / result.child_session_id).exists()


def test_large_output_is_truncated_in_the_middle(session):
    code = "print('head')\nfor _ in range(200): print('x' * 10**6)\nprint('tail')"

    response = session.delegate({"code": code}).response

    assert response.startswith("head") and response.endswith("tail\n")
    assert "left out" in response and len(response) < 200_000


def test_catastrophic_schema_pattern_blocks_only_its_own_child(session):
    schema = {"type": "string", "pattern": "^(a+)+$"}
    blocked = session.delegate({"code": "'a' * 80 + 'b'", "output_schema": schema}, wait=False)
    wait_until(lambda: session.call("transcript", session=blocked.id)["entries"][1:])

    assert session.delegate(SIBLING_REQUEST | {"output_schema": {}}).structured_output == 42
    assert session.collect(blocked, 0).status == "running"
    assert "could not be checked within" in session.collect(blocked).error
    assert session.delegate({"code": "'aa'", "output_schema": schema}).structured_output_satisfied


@pytest.mark.parametrize(
    ("schema", "code", "cause"),
    [
        ({"minimum": 0, "maximum": 1}, "float('nan')", "within no bounds"),
        ({"multipleOf": 0.5}, "float('inf')", "Error"),
        ({"additionalProperties": False}, "{'k' * 2_000_000: 1}", "not allowed"),
        ({"additionalProperties": {"const": 0}}, "{'k' * 2_000_000: 1}", "0 was expected"),
    ],
)
def test_edge_case_value_fails_its_schema_with_the_cause(session, schema, code, cause):
    result = session.delegate({"code": code, "output_schema": schema})

    assert result.failure == "output_schema" and cause in result.error and len(result.error) < 2000


def build_nested_schema(depth):
    return {"not": build_nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"output_schema": build_nested_schema(70)}, "64"),
        ({"output_schema": {"description": "x" * 2**20}}, "1048576 bytes"),
        ({"parameters": {"a": build_nested_schema(70)}}, "64"),
        ({"outputs": ["a"] * 1001}, "1000"),
        ({"outputs": ["*" * 1001]}, "1000"),
    ],
)
def test_request_over_a_limit_starts_nothing(session, fields, cause):
    with pytest.raises(osorch.InvalidRequest, match=cause):
        session.delegate({"code": "1"} | fields)

    assert session.children() == []


@pytest.mark.parametrize(
    "code",
    [
        "import os; open(b'latin-\\xe9', 'w').close(); os.listdir()",
        "{'\\ud800': 1}",
        "{'\\ud800': object()}",
        "import json; open('result.json', 'w').write(json.dumps('\\ud800'))",
    ],
)
def test_lone_surrogate_in_a_result_is_reported(confined_session, code):
    without_schema, with_schema = confined_session.delegate(
        [{"code": code}, {"code": code, "output_schema": {}}]
    )

    assert "which is no character" in (without_schema.error or " ".join(without_schema.warnings))
    assert with_schema.status == "failed" and "which is no character" in with_schema.error
