"""The seccomp filter denies the operations that each Landlock ABI is documented not to restrict."""

import os
import socket
import subprocess

import pytest

from osorch.guest import landlock


@pytest.fixture(params=[1, 2, 5, 99])
def landlock_harness(request, get_harness, monkeypatch):
    version = min(request.param, landlock.get_abi_version())
    monkeypatch.setattr(landlock, "get_abi_version", lambda: version)
    return get_harness("landlock")


@pytest.mark.parametrize(
    "attempt",
    [
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.open(path, os.O_ACCMODE | os.O_TRUNC)",
        "os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW)",
        "os.truncate(path, 0)",
        "ctypes.CDLL(None).syscall(437, -100, path.encode(), struct.pack('3Q', 512, 0, 0), 24)",
    ],
)
def test_file_outside_the_workspace_cannot_be_truncated(landlock_harness, attempt):
    kernel_input, hidden_file = (
        landlock_harness.create_input("in.txt", "data"),
        landlock_harness.create_input("other", "data"),
    )

    for file in (kernel_input, hidden_file):
        landlock_harness.run_cells(
            f"import ctypes, os, struct; path = {str(file.path)!r}; {attempt}",
            inputs=[kernel_input],
        )

    assert kernel_input.path.read_text() == hidden_file.path.read_text() == "data"


def test_workspace_file_can_be_truncated(landlock_harness):
    source = "open('f', 'w').write('old'); open('f', 'w+').read()"

    assert landlock_harness.run_cells(source).value == ""


def test_descriptor_owner_cannot_signal_another_process(landlock_harness):
    source = """
import fcntl, os
reader, writer = os.pipe()
fcntl.fcntl(reader, fcntl.F_SETOWN, {}); fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
os.write(writer, b'.')"""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other_process:
        landlock_harness.run_cells(source.format(other_process.pid))

    assert other_process.returncode == 0


def test_datagram_cannot_reach_another_unix_socket(landlock_harness):
    for address in (
        f"{landlock_harness.runtime_directory}/datagrams",
        f"\0{landlock_harness.runtime_directory}",
    ):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
            server.bind(address)
            source = f"import socket; socket.socket(1, socket.SOCK_DGRAM).sendto(b'.', {address!r})"

            assert "PermissionError" in landlock_harness.run_cells(source, network=True).error
    os.remove(f"{landlock_harness.runtime_directory}/datagrams")


@pytest.mark.parametrize(
    "attempt",
    [
        "fcntl.ioctl(file, 0x40086602, struct.pack('l', flags | 0x40))",  # `chattr +d`
        "fcntl.ioctl(file, 0x401C5820, struct.pack('5I8x', 0x80, 0, 0, 0, 0))",
    ],
)
def test_flags_of_a_readable_file_cannot_be_changed(landlock_harness, attempt):
    kernel_input = landlock_harness.create_input("in.txt", "data")
    before = kernel_input.path.stat().st_ctime_ns
    setup_source = """
import fcntl, struct
file = open('in.txt')
[flags] = struct.unpack('l', fcntl.ioctl(file, 0x80086601, bytes(8)))"""

    landlock_harness.run_cells(setup_source, attempt, inputs=[kernel_input])

    assert kernel_input.path.stat().st_ctime_ns == before
