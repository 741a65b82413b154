"""Environments are written for installers, compared, and built from an untrusted record."""

import json
import subprocess
import sys
import zipfile
from platform import python_version

import pytest
import yaml

from osorch.contracts.errors import InvalidRequest, KernelError
from osorch.contracts.execution import Environment, Package
from osorch.provenance.export import environments
from osorch.provenance.export.environments import (
    build_environment,
    list_environment_differences,
    write_environments,
)


def build_package(name, version, manager="pip", **fields):
    return Package(name=name, version=version, manager=manager, **fields)


def build_record(*packages, **fields):
    defaults = {"language": "python", "language_version": python_version(), "hash_seed": 0} | fields
    return Environment(digest="ab" * 32, kernel=None, platform="p", packages=packages, **defaults)


def write_and_read(directory, environment):
    write_environments(directory, {environment.digest: environment})
    return {path.name: path.read_text() for path in directory.glob("environment/*/*")}


def test_python_environment_is_written_for_pip_and_conda(tmp_path):
    files = write_and_read(
        tmp_path,
        build_record(
            build_package("matplotlib", "3.9.1"),
            build_package("matplotlib-base", "3.9.1", "conda", build="py312_0"),
            build_package("six", "1.17.0"),
            build_package("osorch", "0.1.0"),
            build_package("mine", "1.0", editable=True),
            build_package("odd\n--index-url x", "1"),
        ),
    )
    pins = [line for line in files["requirements.txt"].splitlines() if not line.startswith("#")]
    assert pins == ["matplotlib==3.9.1", "six==1.17.0"]
    conda = yaml.safe_load(files["environment.yml"])
    assert conda["dependencies"] == ["matplotlib-base=3.9.1=py312_0", {"pip": ["six==1.17.0"]}]
    assert conda["variables"] == {"PYTHONHASHSEED": "0"}


def test_r_environment_is_written_for_renv(tmp_path):
    packages = build_package("stats", "4.4.1", "r"), build_package("MASS", "7.3-61", "r")
    files = write_and_read(
        tmp_path, build_record(*packages, language="r", language_version="4.4.1")
    )
    lock = json.loads(files["renv.lock"])
    assert {name: entry["Version"] for name, entry in lock["Packages"].items()} == {
        "MASS": "7.3-61"
    }


def test_differences_name_each_package():
    old = build_record(
        build_package("gone", "1"), build_package("Same_Name", "1"), build_package("numpy", "1.26")
    )
    new = build_record(
        build_package("numpy", "2.0"), build_package("same-name", "1"), variables={"TZ": "UTC"}
    )
    assert list_environment_differences(old, old) == []
    assert list_environment_differences(old, new) == [
        "numpy: 1.26, now 2.0",
        "gone: 1, now absent",
        "variable TZ: absent, now UTC",
    ]


@pytest.mark.parametrize(
    "record",
    [
        build_record(build_package("--index-url=x", "1")),
        build_record(build_package("a @ file:///a", "1")),
        build_record(build_package("a", "1 --no-binary :all:")),
        build_record(build_package("a", "1\n")),
        build_record(build_package("a", "1.tar.gz")),
        build_record(build_package("other::a", "1", "conda")),
        build_record(language_version="../python"),
    ],
)
def test_only_validated_names_and_versions_reach_an_installer(tmp_path, record):
    with pytest.raises(InvalidRequest, match="not a plain name and version"):
        build_environment(tmp_path, record, tmp_path / "env")
    assert not (tmp_path / "env").exists()


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A local directory as the only index, with the wheel tiny and the source package risky."""
    directory = tmp_path / "index"
    directory.mkdir()
    with zipfile.ZipFile(directory / "tiny-1.2-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "ANSWER = 42")
        info = "tiny-1.2.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.2\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    with zipfile.ZipFile(directory / "risky-1.0.zip", "w") as source:
        source.writestr("risky-1.0/setup.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = [{str(directory)!r}]\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(directory))


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_environment_is_built_only_from_wheels(tmp_path, index, monkeypatch, installer):
    if installer == "pip":
        pytest.importorskip("pip")
        monkeypatch.setattr(environments, "_find_program", lambda name: None)
    record = build_record(build_package("tiny", "1.2"), build_package("osorch", "0.1.0"))
    python = build_environment(tmp_path, record, tmp_path / "env")
    code = "import sys, tiny; print(tiny.ANSWER, sys.prefix)"
    output = subprocess.check_output([python, "-c", code], text=True)
    assert output.split() == ["42", str(tmp_path / "env")]
    assert python != sys.executable
    with pytest.raises(KernelError, match="prebuilt"):
        build_environment(tmp_path, build_record(build_package("risky", "1.0")), tmp_path / "other")
    assert not (tmp_path / "ran").exists()


def test_target_with_other_files_is_not_modified(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "thesis.tex").touch()
    with pytest.raises(InvalidRequest, match="holds other files"):
        build_environment(tmp_path, build_record(), tmp_path / "env")
    assert (tmp_path / "env" / "thesis.tex").exists()
