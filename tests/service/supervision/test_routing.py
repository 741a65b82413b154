"""Profiles, and the four steps that select a child's backend and model."""

import pytest

import osorch
from osorch.contracts.delegation import DelegateRequest
from osorch.contracts.errors import FieldError
from osorch.contracts.results import Descriptor
from osorch.host.config import parse_settings
from osorch.rules.routing import select_route
from tests.service.supervision.scripted_run import call_delegate

WITH_PROFILE, WITH_MODEL = {"agent_profile": "lead", "backend": None}, {"model": "two"}


@pytest.mark.parametrize(
    ("parent", "fields", "expected"),
    [
        (WITH_PROFILE, {"model": "one"}, ("model", "one")),
        (WITH_PROFILE, {"agent_profile": "lead"}, ("model", "two")),
        (WITH_PROFILE, {}, ("other", "four")),
        (WITH_MODEL, {}, ("model", "two")),
        (WITH_MODEL, {"agent_profile": "sceptic"}, ("model", "two")),
        (WITH_MODEL, {"backend": "other"}, ("other", "three")),
    ],
    ids=["pin", "profile", "subagent default", "parent", "a role alone", "another backend"],
)
def test_child_calls_the_resolved_model(run, parent, fields, expected):
    child = run.create_agent(name="inner", **{"backend": None} | fields)
    run.execute_agent(run.create_agent(call_delegate(child.request), **parent))
    assert (run.get_node("inner")["backend"], child.script.requests[0].model) == expected
    assert run.get_node("inner")["model"] == expected[1]


def test_profile_supplies_its_instructions_and_budget(run):
    agent = run.create_agent(agent_profile="auditor", backend=None)
    assert run.get_node(run.execute_agent(agent))["budget"]["turns"] == 3
    assert "Doubt every estimate." in agent.last_request_text


def test_unavailable_route_fails_the_batch_before_any_child_exists(run):
    invalid_fields = [{"model": "five"}, {"agent_profile": "editor"}, {"backend": "nothing"}]
    with pytest.raises(osorch.PreflightError) as raised:
        run.user.delegate([run.create_agent(**fields).request for fields in ({}, *invalid_fields)])
    violations = [(error.index, error.field) for error in raised.value.errors]
    assert violations == [(1, "model"), (2, "agent_profile"), (3, "backend")]
    assert not run.user.children()


def resolve_route(parent=None, **fields):
    def build_descriptor(name, priority, *capabilities, **options):
        capabilities = ["model", *capabilities]
        return Descriptor(
            name=name,
            adapter="a",
            agent=True,
            capabilities=capabilities,
            priority=priority,
            **options,
        )

    backends = [
        build_descriptor("absent", 0, "cost", problem="Install it."),
        build_descriptor("cloud", 1, "cost", providers=["x", "y"]),
        build_descriptor("local", 2, models=["small"], default_model="small"),
    ]
    profiles = {
        "metered": {"requires": ["cost"]},
        "either": {"backend": ["absent", "local", "cloud"]},
        "private": {"backend": "local"},
        "impossible": {"backend": "local", "requires": ["cost"]},
    }
    return select_route(
        DelegateRequest(task="t", **fields),
        parent,
        parse_settings({"profiles": profiles}),
        lambda name: [backend for backend in backends if name in (None, backend.name)],
    )


def test_profile_selects_a_ready_backend_with_its_required_capabilities():
    local = resolve_route(backend="local")
    assert resolve_route(agent_profile="either").backend == "local"
    metered = resolve_route(local, agent_profile="metered")
    assert (metered.backend, metered.model) == ("cloud", None)
    with pytest.raises(FieldError, match="lacks cost"):
        resolve_route(agent_profile="impossible")


def test_pinned_model_selects_the_backend_that_lists_it():
    assert resolve_route().backend == "cloud"
    assert resolve_route(model="small").backend == "local"


def test_unknown_model_does_not_fall_back_to_another_backend():
    with pytest.raises(FieldError, match="has no model"):
        resolve_route(agent_profile="private", model="large")
    with pytest.raises(FieldError, match="has no model"):
        resolve_route(resolve_route(backend="local"), model="smal")


def test_parent_model_is_not_inherited_by_another_provider():
    parent = resolve_route(provider_id="x", model="x-large")
    assert (resolve_route(parent).model, resolve_route(parent, provider_id="y").model) == (
        "x-large",
        None,
    )
