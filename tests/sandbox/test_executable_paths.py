"""Entries of PATH expose software, but never the project or the home directory."""

import pytest

from osorch.sandbox.executable_paths import ExecutablePaths


@pytest.fixture
def resolve_entry(tmp_path):
    project = str(tmp_path / "home/project")
    paths = ExecutablePaths([project], [project, str(tmp_path / "home")])

    def resolve_relative(name):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        readable = paths.resolve_search_path([str(tmp_path / name)])
        return [path.removeprefix(f"{tmp_path}/") for path in readable]

    return resolve_relative


@pytest.mark.parametrize("name", ["home", "home/project", "home/project/scripts"])
def test_private_directory_is_not_readable(resolve_entry, name):
    assert resolve_entry(name) == []


@pytest.mark.parametrize("name", ["home/bin", "home/project/bin"])
def test_bin_in_a_private_directory_exposes_only_itself(resolve_entry, name):
    assert resolve_entry(name) == [name]


def test_virtual_environment_in_the_project_is_readable(resolve_entry, tmp_path):
    (tmp_path / "home/project/.venv").mkdir(parents=True)
    (tmp_path / "home/project/.venv/pyvenv.cfg").touch()

    assert resolve_entry("home/project/.venv/bin") == ["home/project/.venv"]


def test_share_is_readable_except_in_dot_local(resolve_entry):
    assert "opt/share" in resolve_entry("opt/bin")
    assert "home/.local/lib" in resolve_entry("home/.local/bin")
    assert "home/.local/share" not in resolve_entry("home/.local/bin")
