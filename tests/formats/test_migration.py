"""Format 1 manifests, as a release wrote them, become valid format 2 manifests."""

import json
import random
import tarfile
import zipfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import pytest

from osorch.contracts.manifest import Manifest
from osorch.formats.exports import DamagedExport, load_manifest, seal_manifest
from osorch.formats.migration import migrate_manifest

TESTS_DIRECTORY = Path(__file__).parents[1]
EXPORT_NAMES = ["study", "rerun", "r", "engine.zip", "format-1.zip"]


def read_zipped_manifest(file):
    with zipfile.ZipFile(file) as archive:
        [name] = [name for name in archive.namelist() if Path(name).name == "manifest.json"]
        return archive.read(name)


@pytest.fixture(scope="module")
def manifest_texts():
    texts = {"format-1.zip": read_zipped_manifest(TESTS_DIRECTORY / "provenance/format-1.zip")}
    with tarfile.open(TESTS_DIRECTORY / "released/ba82503/exports.tar.xz") as archive:
        for member in archive:
            path = Path(member.name)
            if path.name == "manifest.json":
                texts[path.parent.name] = archive.extractfile(member).read()
            elif path.name == "engine.zip":
                texts[path.name] = read_zipped_manifest(BytesIO(archive.extractfile(member).read()))
    return texts


def migrate_text(text):
    return Manifest.model_validate(migrate_manifest(json.loads(text)))


@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_migration_preserves_session_fields_and_step_indexes(manifest_texts, name):
    original = json.loads(manifest_texts[name])

    migrated = migrate_text(manifest_texts[name]).model_dump(mode="json")

    assert migrated["format_version"] == 2
    for before, after in zip(original["sessions"], migrated["sessions"], strict=True):
        changed_keys = {key for key in before if before[key] != after.get(key)}
        assert changed_keys <= {"labels", "inputs", "steps"}
        for old_step, new_step in zip(before["steps"], after["steps"], strict=True):
            if child_id := new_step.pop("child", None):
                new_step["children"] = [child_id]
            assert new_step.items() <= old_step.items()
            assert not any(old_step[key] for key in old_step.keys() - new_step.keys())


def test_labels_become_plan_links(manifest_texts):
    manifest = migrate_text(manifest_texts["study"])

    links = [child.plan for child in manifest.children if child.plan]
    worker, reviewer = [link for link in links if link.track == "count"]

    assert (worker.workflow, worker.phase, worker.steps) == ("plan", "measure", ["read"])
    assert reviewer.reviews == manifest.steps[0].sessions[0]
    assert (manifest.root.plan, manifest.root.depth, manifest.children[0].depth) == (None, 0, 1)


def test_details_become_typed_fields(manifest_texts):
    manifest = migrate_text(manifest_texts["study"])

    claim, review = manifest.claims[-1], manifest.reviews[-1]
    [team] = manifest.plans[0].teams.values()

    assert (claim.workflow, claim.phase_id, claim.track_id) == ("plan", "report", "mean")
    assert (review.round, review.entries, review.verdict) == (1, [0, 2], "ACCEPT")
    assert review.claim in [claim.id for claim in manifest.claims]
    assert [version.number for version in manifest.plans] == [1, 1, 2]
    assert (team.barrier, team.stale) == ("ok", False)


def test_findings_and_canonical_outputs_keep_their_references(manifest_texts):
    data = json.loads(manifest_texts["study"])
    finding = {"track_id": "sum", "session_id": "s_1", "round": 1, "source": "host"}
    data["reviews"][0]["findings"] = [finding | {"kind": "replay_differs", "message": "Differs."}]
    data["plans"][0]["teams"]["team"]["canonical"] = [{"path": "a.txt", "artifact_id": "a_1"}]

    manifest = Manifest.model_validate(migrate_manifest(data))

    assert manifest.reviews[0].findings[0].session_id == "s_1"
    assert manifest.plans[0].teams["team"].canonical[0].artifact_id == "a_1"


def test_only_the_papermill_archive_is_marked_extracted(manifest_texts):
    extracted_filenames = {
        (name, binding.filename)
        for name in EXPORT_NAMES
        for child in migrate_text(manifest_texts[name]).children
        for binding in child.inputs
        if binding.extracted
    }

    assert extracted_filenames == {("engine.zip", ".papermill-folder.zip")}


def test_format_2_data_is_returned_unchanged(manifest_texts):
    manifest = migrate_text(manifest_texts["study"])

    assert migrate_text(manifest.model_dump_json()) == manifest


def test_malformed_format_1_data_raises_damaged_export(manifest_texts, tmp_path):
    generator, loaded_count = random.Random(0), 0
    for _ in range(200):
        data = container = json.loads(manifest_texts["study"])
        key = generator.choice(["sessions", "approvals", "plans", "steps", "claims", "reviews"])
        while isinstance(value := container[key], dict | list) and value:
            if generator.random() < 0.2:
                break
            keys = list(value) if isinstance(value, dict) else range(len(value))
            container, key = value, generator.choice(keys)
        container[key] = generator.choice([None, 1, "text", [], [[]], {}, {"key": []}])
        if generator.random() < 0.2:
            del container[key]
        content = json.dumps(data, indent=1).encode() + b"\n"
        (tmp_path / "manifest.json").write_bytes(seal_manifest(content))

        with suppress(DamagedExport):
            load_manifest(tmp_path)
            loaded_count += 1

    assert 0 < loaded_count < 100
