"""A child's files, filenames and calls cannot reach outside its session."""

import io
import tarfile
from pathlib import Path

import pytest

import osorch
from osorch.client import hosts
from osorch.contracts import limits
from tests.projects import wait_until

PRELUDE = """
import io, osorch
session = osorch.connect()
def get_error_type(function, *arguments, **fields):
    try:
        function(*arguments, **fields)
    except osorch.OsorchError as error:
        return type(error).__name__
"""
FILENAMES = [
    "a b.txt",
    " é́ .txt",
    "データ/ملف.txt",
    "-rf",
    "a\\b\n'\"$(x)*.txt",
    "100%#?.txt",
    "é" * 127,
]


@pytest.fixture
def secret(tmp_path):
    (path := tmp_path / "secret.txt").write_text("private")
    path.chmod(0o600)
    before = path.stat()
    yield path
    assert (path.read_text(), path.stat().st_ctime_ns) == ("private", before.st_ctime_ns)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("code", "outputs"),
    [
        ("os.symlink(secret, 'a'); os.symlink(directory, 'b'); os.mkfifo('c')", None),
        ("os.symlink(secret, 'result.json')", None),
        ("os.mkfifo('result.json')", None),
        ("os.symlink(directory, 'd')", ["d", "d/*"]),
        ("os.mkdir('d'); os.symlink(secret, 'd/a')", ["d"]),
        ("os.mkdir('d'); os.mkfifo('d/a')", ["d"]),
        ("os.link(secret, 'a')", None),
        ("os.symlink(secret, 'a'); os.chmod('a', 0o777)", None),
        ("open('../' * 20 + directory + '/new', 'w').write('x')", None),
    ],
)
def test_links_fifos_and_parent_paths_cannot_escape_the_workspace(
    confined_session, secret, code, outputs
):
    parameters = {"secret": str(secret), "directory": str(secret.parent)}
    request = {"code": f"import os; {code}", "parameters": parameters, "outputs": outputs}

    result = confined_session.delegate(request, timeout=60)

    assert result.status != "running" and result.failure != "host", result.error
    assert result.artifact_ids == [] and "private" not in str(result.to_json())


def test_captured_value_is_not_written_through_a_symbolic_link(confined_session, secret):
    code = "import numpy, os; os.symlink(secret, 'result.npy'); numpy.ones(1)"

    assert list(
        confined_session.delegate({"code": code, "parameters": {"secret": str(secret)}}).value
    ) == [1]


def test_files_with_mode_zero_are_stored_and_the_workspace_is_removed(confined_session):
    code = """
import os
for base in ('.', os.environ['HOME'], os.environ['TMPDIR']):
    os.makedirs(f'{base}/d/e'); open(f'{base}/d/e/f.txt', 'w').write('kept')
    for name in ('d/e/f.txt', 'd/e', 'd', '.'): os.chmod(f'{base}/{name}', 0)"""

    as_files, as_directory = confined_session.delegate(
        [{"code": code}, {"code": code, "outputs": ["d"]}]
    )

    assert as_files.artifacts["d/e/f.txt"].load() == "kept"
    assert (as_directory.artifacts["d"].load() / "e/f.txt").read_text() == "kept"
    assert not (confined_session.project / ".osorch/workspaces" / as_files.id).exists()


@pytest.mark.parametrize("name", ["..", "../a", "/tmp/a", "a/../../b", "a//b", "a\0", "x" * 256])
def test_unsafe_filename_is_rejected_by_every_operation(confined_session, name):
    Path("file").write_text("")
    code = f"""{PRELUDE}
get_error_type(session.transport.upload, io.BytesIO(), dict(name=name), session.id)"""

    with pytest.raises(osorch.InvalidRequest):
        confined_session.add("file", name=name)
    with pytest.raises(osorch.InvalidRequest):
        confined_session.delegate({"code": "1", "inputs": {name: confined_session.add("file").id}})
    assert (
        confined_session.delegate({"code": code, "parameters": {"name": name}}).value
        == "InvalidRequest"
    )


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_uploaded_directory_accepts_only_regular_files(confined_session, secret, kind):
    member = tarfile.TarInfo("../" * 20 + str(secret) if kind == tarfile.REGTYPE else "a")
    member.type, member.linkname = kind, str(secret)
    metadata = {"name": "d", "kind": "folder"}

    with pytest.raises(osorch.InvalidRequest):
        confined_session.transport.upload(
            io.BytesIO(member.tobuf() + bytes(1024)), metadata, confined_session.id
        )


def test_unicode_filenames_round_trip(confined_session):
    write_code = """
import pathlib
for name in names:
    path = pathlib.Path(name); path.parent.mkdir(exist_ok=True); path.write_text(name)"""
    result = confined_session.delegate(
        {"name": "größe / 大小", "code": write_code, "parameters": {"names": FILENAMES}}
    )
    read_request = {
        "code": "[open(name).read() for name in names]",
        "parameters": {"names": FILENAMES},
    }

    assert sorted(result.artifacts) == sorted(FILENAMES)
    assert (
        confined_session.delegate(read_request | {"artifact_ids": result.artifact_ids}).value
        == FILENAMES
    )
    assert confined_session.collect("größe / 大小") == result


def test_child_cannot_impersonate_a_session_or_use_a_sibling_socket(confined_session):
    sibling = confined_session.delegate(
        {"code": "import osorch; osorch.connect().messages(None)"}, wait=False
    )
    private = confined_session.add([1], name="private")
    code = f"""{PRELUDE}
import glob, os, socket
own_socket = os.environ['OSORCH_SOCKET']
others = [path for path in sockets if path != own_socket]
connected = [path for path in others if not socket.socket(1).connect_ex(path)]
as_root = session.transport.call('open_session', {{'session_id': root}}, root)['session']['id']
[
    connected,
    as_root == session.id,
    get_error_type(session.transport.call, 'collect', {{'children': [sibling]}}, root),
    get_error_type(session.transport.download, private, io.BytesIO(), root),
    get_error_type(session.delegate, {{'code': '1', 'artifact_ids': [private]}}),
    get_error_type(session.delegate, {{'notebook': private}}),
    get_error_type(session.retry, [sibling]),
]"""
    directory = Path(hosts.find_host(confined_session.project).socket).parent
    wait_until(lambda: len(list(directory.glob("*.sock"))) >= 2)
    parameters = {"root": confined_session.id, "sibling": sibling.id, "private": private.id}
    parameters["sockets"] = [str(path) for path in directory.iterdir() if path.is_socket()]

    result = confined_session.delegate(
        {"code": code, "parameters": parameters, "permission_profile": "network"}
    )
    confined_session.stop_child(sibling)

    error_types = ["NotFound", "NotFound", "PreflightError", "PreflightError", "NotFound"]
    assert result.value == [[], True, *error_types]


def test_ids_of_another_project_raise_not_found(confined_session, shared_project):
    other = shared_project.connect()
    foreign = other.delegate({"code": "open('f', 'w').close()"})

    for operation, fields in [
        ("collect", {"children": [foreign.id]}),
        ("stop_child", {"children": [foreign.id]}),
        ("retry", {"children": [foreign.id]}),
        ("send_message", {"target": foreign.id, "message": "hello"}),
        ("get_artifact", {"artifact_id": foreign.artifact_ids[0]}),
        ("transcript", {"session": foreign.id}),
        ("remove_run", {"root_id": other.id}),
        ("open_session", {"session_id": other.id}),
    ]:
        with pytest.raises(osorch.NotFound):
            confined_session.call(operation, **fields)


def test_flood_of_calls_is_throttled_and_excess_connections_are_rejected(confined_session):
    code = f"""{PRELUDE}
import copy, os, socket, time
start = time.monotonic()
for _ in range({3 * limits.CHILD_CALLS_PER_SECOND}): session.call('messages')
seconds, sockets = time.monotonic() - start, []
for _ in range({limits.CHILD_CONNECTIONS}):
    sockets.append(socket.socket(socket.AF_UNIX))
    sockets[-1].connect(os.environ['OSORCH_SOCKET'])
[seconds, get_error_type(copy.copy(session.transport).call, 'messages', {{}})]"""

    seconds, error_type = confined_session.delegate({"code": code}).value

    assert seconds >= 1.99 and error_type == "LimitExceeded"


def test_large_concurrent_uploads_all_succeed(confined_session):
    code = """
import osorch
from concurrent.futures import ThreadPoolExecutor
session = osorch.connect()
def upload_value(index):
    return session.add(['x' * 3_000_000], name=f'v{index}').size
list(ThreadPoolExecutor(4).map(upload_value, range(4)))"""

    assert confined_session.delegate({"code": code}).value == [3_000_004] * 4
