"""`osorch doctor`. With --live, it gives each ready agent one small task on its real model."""

import secrets
import tempfile
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from osorch.client import hosts, text, wire
from osorch.client.cli.invocation import Invocation, accept_argument
from osorch.client.environment import capture_environment
from osorch.client.results import ChildResult
from osorch.client.session import Session
from osorch.client.transport import create_transport
from osorch.contracts.errors import PreflightError
from osorch.contracts.results import CONFINEMENT_PROPERTIES, Descriptor, Diagnosis
from osorch.formats import units

_wrap_line = textwrap.TextWrapper(
    100, subsequent_indent=" " * 6, break_long_words=False, break_on_hyphens=False
).fill
_LIVE_TASK = (
    "This is a connection test. Your kernel has the variables a and b. Run one cell, "
    "`product = a * b`, submit the expression `product`, and answer with one word."
)
_LIVE_BUDGET = {"turns": 2, "seconds": 180, "children": 0}


@accept_argument("--live", action="store_true", help="try agents on real models")
def diagnose_machine(invocation: Invocation) -> int:
    """Report what this machine supports: confinement, kernels, agents and capacity."""
    is_live = invocation.options.live
    with _open_temporary_run() as session:
        credentials = session.channel.get_credentials()
        report = session.call("doctor", credentials=credentials, environment=capture_environment())
        backends = wire.decode_value(Diagnosis, report).backends
        checks = _check_agents(session, backends) if is_live else []
    project = invocation.transport.project
    status = hosts.find_host(project) and invocation.call("status")
    report["host"] = status or report["host"] | {"project": str(project), "pid": None}
    lines = list(_format_diagnosis(wire.decode_value(Diagnosis, report)))
    if is_live:
        report["live"] = [asdict(check) for check in checks]
        table = text.format_table(map(_build_check_row, checks))
        lines += ["\nLive check", table or "  No agent is ready."]
    invocation.print_output(report, "\n".join(lines))
    return int(is_live and not (checks and all(check.ok for check in checks)))


@contextmanager
def _open_temporary_run() -> Iterator[Session]:
    """Use a new host, which reads the current settings and writes nothing to the project."""
    with tempfile.TemporaryDirectory(prefix="osorch-") as directory:
        transport = create_transport(directory, "cli")
        try:
            yield Session(transport, {"name": "doctor", "environment": capture_environment()})
        finally:
            if host := hosts.find_host(transport.project):
                transport.call("shutdown", {"force": True})
                hosts.wait_for_exit(host)


def _format_diagnosis(diagnosis: Diagnosis) -> Iterator[str]:
    host, confinement = diagnosis.host, diagnosis.confinement
    activity = f"host {host.pid}, {host.active} active" if host.pid else "no host running"
    yield f"osorch {host.version} in {host.project} ({activity})"
    yield f"\nConfinement: {confinement.mode}"
    for name in CONFINEMENT_PROPERTIES:
        yield f"  {name:7}  {'NOT enforced' if name in confinement.gaps else 'enforced'}"
    if confinement.gaps:
        yield '  Your own code still runs. Agents need all four, or the setting isolation = "off".'
    yield "\nBackends"
    for backend in diagnosis.backends:
        state = f"not ready. {backend.problem}" if backend.problem else "ready"
        if backend.agent and not backend.problem:
            state += f", with {', '.join(backend.capabilities)}"
        yield _wrap_line(f"  {backend.name} ({backend.adapter}): {state}")
    yield f"\nKernels: {', '.join(diagnosis.kernels) or 'this Python only'}"
    for title, amounts in (("Capacity", diagnosis.capacity), ("Limits", diagnosis.limits)):
        if isinstance(amounts.get("memory"), int):
            amounts = amounts | {"memory": units.format_size(amounts["memory"])}
        yield _wrap_line(f"{title}: " + ", ".join(f"{name}={n}" for name, n in amounts.items()))


def _build_check_row(check: _AgentCheck) -> list[str]:
    outcome = f"ok in {units.format_duration(check.seconds)}" if check.ok else check.problem
    return [text.format_line(cell or "") for cell in ("", check.backend, check.model, outcome)]


@dataclass
class _AgentCheck:
    backend: str
    adapter: str
    model: str | None = None
    ok: bool = False
    seconds: float = 0.0
    problem: str | None = None


def _check_agents(session: Session, backends: Iterable[Descriptor]) -> list[_AgentCheck]:
    """Check each ready agent, on the adapter that a request would be routed to."""
    checks: dict[str, _AgentCheck] = {}
    for backend in sorted(backends, key=lambda backend: backend.priority):
        if backend.agent and not backend.problem:
            checks.setdefault(backend.name, _AgentCheck(backend.name, backend.adapter))
    # No model can guess the product, so a correct one shows that its tools work.
    a, b = (secrets.randbelow(10**6) + 2 for _ in range(2))
    request = {
        "task": _LIVE_TASK,
        "parameters": {"a": a, "b": b},
        "output_schema": {"type": "integer"},
        "permission_profile": "read_only",
        "budget": _LIVE_BUDGET,
    }
    started = []
    for name, check in checks.items():
        try:
            started.append(session.delegate(request | {"backend": name, "name": name}, wait=False))
        except PreflightError as error:
            check.problem = error.errors[0].message
    try:
        results = session.collect(started, timeout=2 * _LIVE_BUDGET["seconds"])
    finally:
        if started:
            session.stop_child(started, "The live check ended.")
    for result in results:
        check = checks[result.name]
        check.model, check.seconds = result.model, round(result.usage.seconds, 1)
        check.problem = _find_error(result, a * b)
        check.ok = check.problem is None
    return list(checks.values())


def _find_error(result: ChildResult, expected: int) -> str | None:
    if result.status != "completed":
        return result.error or f"It did not finish: it was {result.state}."
    if result.structured_output != expected:
        return f"It submitted {result.structured_output!r:.80}, not {expected}."
    return None
