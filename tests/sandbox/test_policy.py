"""The config that a policy produces. No process is confined here."""

import json
import os

import pytest

from osorch.sandbox.policy import FilesystemView, SandboxPolicy, build_command_prefix, is_within


@pytest.fixture
def home(tmp_path):
    for name in ("software", "project/.venv", "project/data"):
        (tmp_path / name).mkdir(parents=True)
    return tmp_path


@pytest.fixture
def view(home):
    return FilesystemView([home, home / "project/.venv"], hidden=[home / "project"])


@pytest.mark.parametrize(
    ("path", "directory", "expected"),
    [("/a", "/a", True), ("/a/b", "/a/", True), ("/a", "/", True), ("/ab", "/a", False)],
)
def test_is_within_compares_whole_components(path, directory, expected):
    assert is_within(path, directory) is expected


def test_innermost_listed_path_decides_visibility(home, view):
    names = ["software/tool", "project/data", "project/.venv/bin"]

    assert [view.is_visible(str(home / name)) for name in names] == [True, False, True]


def test_view_never_exposes_the_root_directory():
    assert "/" not in FilesystemView(["/"], []).roots


def test_landlock_paths_omit_a_hidden_directory_and_its_parent(home, view):
    paths = {path for path in view.landlock_paths if is_within(path, str(home))}

    assert paths == {str(home / "software"), str(home / "project/.venv")}


def test_view_records_the_links_that_lead_to_a_readable_path(home):
    (home / "link").symlink_to("software")

    view = FilesystemView([home / "link"], [])

    assert view.links[str(home / "link")] == "software"
    assert str(home / "software") in view.roots


def test_mounts_hide_the_project_before_exposing_paths_inside_it(home, view):
    workspace, source = home / "project/data", home / "software"
    policy = SandboxPolicy(view, writable=[workspace], inputs={workspace / "input": source})

    mounts = policy.build_config("namespaces")["mounts"]

    assert [mount for mount in mounts if is_within(mount[2], str(home))] == [
        ("read", str(home), str(home)),
        ("hide", "", str(home / "project")),
        ("read", str(home / "project/.venv"), str(home / "project/.venv")),
        ("write", str(workspace), str(workspace)),
        ("input", str(source), str(workspace / "input")),
    ]


@pytest.mark.parametrize(
    ("mode", "private_paths"), [("landlock", []), ("namespaces", ["/tmp", "/dev/shm"])]
)
def test_system_directories_are_writable_only_as_private_mounts(home, view, mode, private_paths):
    config = SandboxPolicy(view, [home], aliases={"/tmp": home}).build_config(mode)

    writable = [path for access, path in config["rules"] if access == "write"]
    assert writable == config["writable"] == [str(home), *private_paths]


def test_seatbelt_profile_escapes_paths(tmp_path, view):
    policy = SandboxPolicy(view, writable=[tmp_path / 'a") (allow default'])

    profile = policy.build_config("seatbelt")["seatbelt_profile"]

    assert f'(allow file* network* (subpath "{tmp_path}/a\\") (allow default"))' in profile


@pytest.mark.parametrize("network", [False, True])
def test_seatbelt_profile_allows_ip_only_with_network(view, network):
    profile = SandboxPolicy(view, network=network).build_config("seatbelt")["seatbelt_profile"]

    assert ("(remote ip)" in profile) is network


def test_command_prefix_passes_config_host_and_control_descriptor(view):
    config = SandboxPolicy(view).build_config("off")

    *_, config_json, host_pid, descriptor = build_command_prefix(config, control_descriptor=7)

    assert (json.loads(config_json), host_pid, descriptor) == (config, str(os.getpid()), "7")
