"""A child's calls in an exported notebook resolve to its recorded children."""

import pytest

import osorch
from osorch.client.connection import install_transport
from osorch.client.exported.recorded_transport import RecordedTransport
from osorch.contracts.results import State
from osorch.contracts.steps import DelegateStep
from tests.provenance.report.manifests import ExportBuilder


@pytest.fixture
def session(tmp_path):
    export = ExportBuilder(tmp_path / "run")
    parent = export.add_child("parent", [export.add_artifact("data.txt", b"input")])
    fit = export.add_child("fit", parent_id=parent.id, structured_output=1)
    export.add_artifact("fit.txt", b"output", fit)
    failed = export.add_child("flaky", parent_id=parent.id, state=State.FAILED)
    retried = export.add_child("flaky", parent_id=parent.id, retry_of=failed.id, attempt=2)
    parent.steps = [
        DelegateStep(children=[fit.id, failed.id], from_kernel=True),
        DelegateStep(children=[retried.id], from_kernel=True),
    ]
    install_transport(RecordedTransport(export.directory, export.manifest, parent))
    yield osorch.connect()
    install_transport(None)


def test_inputs_and_results_are_read_from_the_export(session):
    result = session.delegate({"name": "fit", "code": "1"})

    assert session.inputs["data.txt"].load() == "input"
    assert (result.value, result.artifacts["fit.txt"].load()) == (1, "output")
    assert session.collect("fit").id == result.id


def test_retry_returns_the_recorded_attempt(session):
    results = session.delegate([{"name": "fit", "code": "1"}, {"name": "flaky", "code": "2"}])

    assert [result.attempt for result in session.retry(results)] == [1, 2]
    assert [result.attempt for result in session.retry(results)] == [1, 2]


@pytest.mark.parametrize(
    "fields", [{"name": "other", "code": "1"}, {"name": "fit", "task": "Fit."}]
)
def test_unrecorded_request_is_rejected(session, fields):
    with pytest.raises(osorch.InvalidRequest, match="no record of this `delegate`"):
        session.delegate(fields)
