"""Scrubbing and withholding, on manifests that no run produced."""

import dataclasses
import json
import zipfile

import pytest

from osorch.contracts.errors import InvalidRequest
from osorch.contracts.manifest import Approval, SessionRecord, ValueSource
from osorch.provenance.export.bundle import ExportBundle
from osorch.provenance.export.scrubber import Scrubber
from tests.provenance.report.manifests import TIME, ExportBuilder


@pytest.fixture
def builder(tmp_path):
    return ExportBuilder(tmp_path / "export")


@pytest.fixture
def scrubber(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "aquill")
    return Scrubber(lambda text: text.replace("hunter2", "[redacted]"), tmp_path, [])


def list_withheld(builder, scrubber, *patterns):
    artifacts = builder.manifest.artifacts
    paths = {artifact.id: builder.directory / artifact.path for artifact in artifacts}
    ExportBundle(builder.manifest, scrubber, paths).withhold_artifacts(patterns, all_inputs=False)
    return [artifact.name for artifact in artifacts if artifact.withheld]


def test_secrets_and_paths_are_removed_from_every_text_field(builder, scrubber, tmp_path):
    child = builder.add_child("child")
    for field in dataclasses.fields(SessionRecord):
        is_path = field.name in ("notebook", "record", "replay_record")
        if field.type in (str, str | None) and not is_path:
            setattr(child, field.name, f"hunter2 {tmp_path}/data.csv")
        elif field.type == list[str]:
            setattr(child, field.name, [f"hunter2 {tmp_path}/data.csv"])

    manifest = scrubber.scrub_manifest(builder.manifest)

    assert manifest.children[0].agent_profile == "[redacted] <project>/data.csv"
    assert "hunter2" not in manifest.model_dump_json()
    assert str(tmp_path) not in manifest.model_dump_json()


def test_user_name_is_removed_from_prose_but_not_from_parameters(builder, scrubber):
    builder.manifest.root.name = "/home/aquill/aquill notes"
    builder.add_child("child", task="For aquill", parameters={"author": "aquill"})
    fields = {"id": "i", "kind": "question", "root_id": "root", "session_id": "root"}
    texts = {"session_name": "/srv/aquill notes", "title": "Ask aquill", "answer": "aquill agrees"}
    approval = Approval(**fields, **texts, action={"task": "For aquill"}, created=TIME)
    builder.manifest.approvals.append(approval)

    data = json.loads(scrubber.scrub_manifest(builder.manifest).model_dump_json())

    assert data["sessions"][1].pop("parameters") == {"author": "aquill"}
    assert "aquill" not in json.dumps(data)


def test_withholding_covers_copies_and_derived_values(builder, scrubber):
    patients = builder.add_artifact("patients.csv", b"Ada")
    builder.add_artifact("copy.csv", b"Ada")
    builder.add_artifact(
        "mean", b"1", sources=[ValueSource(kind="artifact", reference=patients.id)]
    )
    builder.add_artifact("other.csv", b"Bo")

    assert list_withheld(builder, scrubber, "patients*") == ["patients.csv", "copy.csv", "mean"]


def test_members_of_an_archive_match_only_if_it_is_extracted(builder, scrubber):
    artifact = builder.add_artifact("inputs.zip")
    with zipfile.ZipFile(builder.directory / artifact.path, "w") as archive:
        archive.writestr("data/patients.csv", "Ada")
    [binding] = builder.add_child("child", [artifact]).inputs
    with pytest.raises(InvalidRequest, match="Nothing to withhold"):
        list_withheld(builder, scrubber, "patients.csv")

    binding.extracted = True

    assert list_withheld(builder, scrubber, "patients.csv") == ["inputs.zip"]


def test_approved_code_keeps_a_name_that_equals_the_user_name(builder, scrubber):
    root_id, action = builder.manifest.root.id, {"code": "aquill([1, 2])"}
    names = {"root_id": root_id, "session_id": root_id, "session_name": "run", "title": "Run"}
    builder.manifest.approvals.append(
        Approval(id="p_1", kind="plan", action=dict(action), created=TIME, **names)
    )

    assert scrubber.scrub_manifest(builder.manifest).approvals[0].action == action
