"""An export may come from anyone, so an invalid one is refused with a reason."""

import json
import os
import random
import shutil
import stat
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

import osorch
from osorch.client import lineage
from osorch.client.cli import main
from osorch.formats import exports
from osorch.formats.exports import open_export_directory, verify_export
from osorch.formats.files import hash_untrusted_path
from tests.provenance.studies import (
    FORMAT_1_EXPORT,
    get_verdicts,
    read_manifest,
    rewrite_manifest,
    write_manifest,
)

INPUT = "artifacts/inputs/numbers.txt"


@pytest.fixture
def directory(session):
    shutil.unpack_archive(FORMAT_1_EXPORT, "run")
    return Path("run").resolve()


def replace_with_link(path):
    path.symlink_to(path.rename(Path("moved").resolve()))


def replace_with_fifo(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    ("name", "replace"),
    [
        *(
            (name, replace)
            for name in ("manifest.json", INPUT)
            for replace in (replace_with_link, replace_with_fifo)
        ),
        ("notebooks/add.ipynb", replace_with_fifo),
        ("notebooks", replace_with_link),
        ("artifacts", replace_with_link),
    ],
)
def test_link_or_fifo_fails_verify_and_is_never_read(directory, capsys, name, replace):
    replace(directory / name)

    assert main(["verify", str(directory)]) == 1
    assert name in capsys.readouterr().out
    with pytest.raises(osorch.InvalidRequest):
        osorch.rerun(directory)
    assert not Path("run-rerun").exists()


@pytest.mark.parametrize(
    ("name", "mode", "method", "cause"),
    [
        ("../escaped", stat.S_IFREG, zipfile.ZIP_STORED, "leads outside"),
        ("a/" * 1500 + "b", stat.S_IFREG, zipfile.ZIP_STORED, "too deep"),
        ("artifacts/link", stat.S_IFLNK, zipfile.ZIP_STORED, "neither a file"),
        ("artifacts/pipe", stat.S_IFIFO, zipfile.ZIP_STORED, "neither a file"),
        ("packed", stat.S_IFREG, zipfile.ZIP_BZIP2, "another method"),
        ("manifest.json/inner", stat.S_IFREG, zipfile.ZIP_STORED, "cannot be unpacked"),
    ],
    ids=["outside", "deep", "link", "pipe", "bzip2", "clash"],
)
def test_zip_with_an_invalid_member_is_refused(tmp_path, capsys, name, mode, method, cause):
    path = shutil.copy(FORMAT_1_EXPORT, tmp_path)
    member = zipfile.ZipInfo(name)
    member.external_attr = mode << 16
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(member, "..", method)

    assert main(["verify", path]) == 1
    assert cause in capsys.readouterr().out


@pytest.mark.parametrize(("stated", "cause"), [(2 * 2**30, "too much"), (10, "Bad CRC")])
def test_zip_bomb_is_refused_with_a_true_or_false_size(tmp_path, stated, cause):
    path = Path(shutil.copy(FORMAT_1_EXPORT, tmp_path))
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(2**22))
        archive.getinfo("zeros").file_size = stated

    with pytest.raises(osorch.InvalidRequest, match=cause), open_export_directory(path):
        pass


def test_invalid_record_notebook_is_omitted_from_a_rerun(directory):
    record = "notebooks/records/add.ipynb"
    (directory / record).write_bytes(b"\xff")
    digest = hash_untrusted_path(directory / record)
    rewrite_manifest(directory, lambda manifest: manifest["files"].update({record: digest}))

    result = osorch.rerun(directory)

    assert set(get_verdicts(result).values()) == {"identical"}
    assert result["warnings"] == ["records/add.ipynb is not a notebook, so it is omitted."]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data["sessions"][0].update(record="plan.ipynb"), "unknown notebook"),
        (lambda data: data["sessions"][1]["usage"].update(output_tokens=10**400), "too large"),
        (lambda data: data["sessions"][1].update(started=1e300), "invalid at sessions.1.started"),
        (lambda data: data["artifacts"][1].update(path=INPUT), "listed twice"),
        (
            lambda data: data["artifacts"][0].update(
                sources=[build_self_reference(data["artifacts"][0])]
            ),
            "circle",
        ),
    ],
)
def test_inconsistent_manifest_is_refused(directory, change, cause):
    rewrite_manifest(directory, change)

    with pytest.raises(osorch.InvalidRequest, match=cause):
        exports.load_manifest(directory)


def build_self_reference(artifact):
    return {"kind": "artifact", "reference": artifact["id"]}


def test_verify_prints_no_escape_sequence_of_a_manifest(directory, capsys):
    rewrite_manifest(directory, lambda manifest: manifest["files"].update({"\x1b[2J": "0" * 64}))

    assert main(["verify", str(directory)]) == 1
    assert "\x1b" not in capsys.readouterr().out


TEXTS = ["", ".", "../x", "/x", "a/b", "x" * 300, "\0", "\ud800", "\x1b[2J", "<b>'\"\n", "for"]
TEXTS += ["cell", "input", "keep", "authored", "delegate", "folder", "frame", "failed", "record"]
NUMBERS = [0, -1, 1, 2**31, 10**30, 10**400, 1e308, float("nan"), float("inf")]


def walk_locations(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from walk_locations(value[key])


def mutate_value(manifest, generator):
    """Change one value, mostly to another of its type, so that many mutants pass the schema."""
    locations = list(walk_locations(manifest))
    key = generator.choice(sorted({name for _, name in locations} - {"digest"}, key=str))
    container = generator.choice([other for other, name in locations if name == key])
    old = container[key]
    ids = [record["id"] for record in manifest["sessions"] + manifest["artifacts"]]
    others = [other[name] for other, name in locations if name == key]
    if isinstance(old, bool):
        choices = [not old]
    elif isinstance(old, int | float):
        choices = NUMBERS
    elif isinstance(old, list):
        kind = generator.choice(["file", "artifact", "session", "sessions"])
        source = {"kind": kind, "reference": generator.choice(ids)}
        choices = [[], old * 2, old[::-1], [generator.choice(ids)], [source], *others]
    elif isinstance(old, dict):
        choices = [{}, old | {generator.choice(TEXTS): generator.choice(TEXTS + NUMBERS)}, *others]
    else:
        choices = generator.choice([TEXTS, TEXTS, ids, others, [None, *NUMBERS]])
    container[key] = generator.choice(choices)
    return f"{key} = {container[key]!r:.100}"


def write_mutant(directory, original, seed):
    manifest = json.loads(original)
    change = mutate_value(manifest, random.Random(seed))
    write_manifest(directory, manifest)
    return change


def test_fuzzed_manifest_is_refused_or_works(directory, monkeypatch):
    original, loaded = json.dumps(read_manifest(directory)), []
    for seed in range(250):
        write_mutant(directory, original, seed)
        with suppress(osorch.InvalidRequest):
            manifest = exports.load_manifest(directory)
            loaded.append(seed)
            verify_export(directory, manifest)
            for artifact in manifest.artifacts:
                lineage.trace_lineage(manifest.model_dump(), artifact.id)
    assert 60 < len(loaded) < 190

    for seed in loaded[:12]:
        write_mutant(directory, original, seed)
        with suppress(osorch.InvalidRequest):
            assert main(["verify", osorch.rerun(directory, output="again")["path"]]) == 0, seed
    assert sorted(os.listdir()) == ["again", "run"]
