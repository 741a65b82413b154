"""The crate passes roc-validator, and preserves every name."""

import json
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from rocrate.rocrate import ROCrate

from osorch.contracts.results import State
from osorch.provenance.export.crate import CRATE_FILE, write_crate
from tests.provenance.report.manifests import ExportBuilder
from tests.tools import TOOLS, require

SPECIAL_NAMES = ["a b.csv", "50% #1?.txt", "données/日本.csv", "a%20b.csv", "x:y&z.txt"]


def validate_crates(*directories):
    python = require(TOOLS / "validator" / "bin" / "python", "roc-validator")
    script = Path(__file__).with_name("validate_crate.py")
    return json.loads(subprocess.check_output([python, script, *directories]).splitlines()[-1])


@pytest.fixture
def export(tmp_path):
    export = ExportBuilder(tmp_path / "run")
    inputs = [export.add_artifact(name, name.encode()) for name in SPECIAL_NAMES]
    inputs.append(export.add_artifact("patients.csv", b"secret", withheld="It was withheld."))
    (export.directory / "fit #1.ipynb").write_text("{}")
    (export.directory / "manifest.json").write_text("{}")
    fit = export.add_child("fit #1", inputs, notebook="fit #1.ipynb", agent=True)
    fit.parameters, fit.structured_output = {"a b": {"c": None}}, {"effect": 3.44}
    results = export.add_artifact("results", producer=fit, kind="folder")
    (export.directory / results.path).unlink()
    (export.directory / results.path).mkdir()
    export.add_child("stopped", [results], state=State.CANCELLED, started=None)
    write_crate(export.directory, export.manifest)
    return export


def test_validator_accepts_the_crate_and_rejects_a_damaged_copy(export, tmp_path):
    damaged_path = shutil.copytree(export.directory, tmp_path / "damaged") / CRATE_FILE
    damaged_path.write_text(damaged_path.read_text().replace('"instrument"', '"about"'))

    intact_report, damaged_report = validate_crates(export.directory, damaged_path.parent)

    assert intact_report == {"passed": True, "issues": []}
    assert any("instrument" in issue for issue in damaged_report["issues"])


def test_action_links_inputs_and_results_under_their_original_names(export):
    crate = ROCrate(export.directory)

    fit, stopped = crate.root_dataset["mentions"]
    files = [entity for entity in fit["object"] if entity.type == "File"]
    assert [file["name"] for file in files] == SPECIAL_NAMES
    assert [(export.directory / unquote(file.id)).read_text() for file in files] == SPECIAL_NAMES
    assert stopped["object"][0] is fit["result"][0]
    [withheld] = [entity for entity in fit["object"] if entity["name"] == "patients.csv"]
    assert withheld["sha256"] == export.manifest.artifacts[len(SPECIAL_NAMES)].sha256
    assert withheld not in crate.data_entities
