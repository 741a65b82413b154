"""The SDK over an installed transport, with no host."""

import pickle
from pathlib import Path
from unittest.mock import Mock

import pytest

import osorch
from osorch.client import connection, plans, requests
from osorch.client.channel import SessionChannel


class StubTransport:
    project, in_child = Path(), True

    def call(self, operation, fields, session=None):
        if operation == "open_session":
            opened = {"session": {"id": "s1", "name": "stub"}, "inputs": []}
            return opened | {"credential_variables": ["STUB_KEY"]}
        return [operation, fields, session]


@pytest.fixture
def stub_transport():
    connection.install_transport(transport := StubTransport())
    yield transport
    connection.install_transport(None)


def test_connect_uses_the_installed_transport(stub_transport):
    response = osorch.connect().call("show", path=Path("/a"))
    assert response == ["show", {"path": "/a"}, "s1"]


@pytest.mark.parametrize(("session_id", "message"), [(None, "inside a child"), ("s2", "'s2'")])
def test_fresh_is_rejected_for_an_existing_session(stub_transport, session_id, message):
    with pytest.raises(osorch.InvalidRequest, match=message):
        osorch.connect(session_id=session_id, fresh=True)


def test_pickled_channel_contains_no_model_key(stub_transport, monkeypatch):
    monkeypatch.setenv("STUB_KEY", "dummy-key")
    stub_transport.in_child = False
    channel = SessionChannel(stub_transport, {})
    assert channel.get_credentials() == {"STUB_KEY": "dummy-key"}
    assert b"dummy-key" not in pickle.dumps(channel)


@pytest.mark.parametrize(("parameters", "report_count"), [({}, 0), ({"n": 1}, 1)])
def test_files_read_are_reported_for_a_planner_with_parameters(
    stub_transport, monkeypatch, parameters, report_count
):
    channel = SessionChannel(stub_transport, {})
    channel.trace = Mock()
    monkeypatch.setattr(stub_transport, "call", Mock(return_value={"results": [{}]}))
    plans.start_planner(channel, {"task": "Why?", "parameters": parameters})
    assert channel.trace.send_changes.call_count == report_count


def test_plan_keeps_its_key_order_and_errors_name_the_field_path(stub_transport):
    channel = SessionChannel(stub_transport, {})
    plan = {"phases": [{"delegations": [{"seed": 1}], "name": "fit"}], "task_summary": "Fit."}
    assert repr(requests.encode_plan(channel, plan)) == repr(plan)
    plan["phases"][0]["delegations"].append({"seed": {1}})
    with pytest.raises(osorch.PreflightError) as raised:
        requests.encode_plan(channel, plan)
    [violation] = raised.value.errors
    assert (violation.index, violation.field) == (None, "phases[0].delegations[1].seed")


def test_preset_is_found_by_name_or_code():
    assert "task_id: H3" in plans.load_preset("peer-review") == plans.load_preset("h3")
    assert plans.load_preset("absent") is None
