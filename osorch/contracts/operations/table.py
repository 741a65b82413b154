"""The table of operations: the types, permitted roles and traits of each.

The types are imported on first use, so a client can read the table without importing pydantic.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache, cached_property
from typing import Any, Literal

lazy from osorch.contracts import plan_state, results, transcript
lazy from osorch.contracts.base import Model
lazy from osorch.contracts.operations import (
    artifacts,
    delegation,
    kernel_tools,
    mcp,
    plans,
    provenance,
    supervision,
)
lazy from osorch.contracts.results import ArtifactInfo, Item, Results

# An alias is evaluated lazily, whereas `dataclass` would import `Model` to read an annotation.
type _TypeLoader = Callable[[], tuple[type[Model], Any]]
Role = Literal["user", "kernel", "agent", "coordinator"]
"""The owner; code in a child's kernel; a child agent over MCP; an outside agent over MCP."""

USER: frozenset[Role] = frozenset({"user"})
CHILD_AGENT: frozenset[Role] = frozenset({"agent"})
AGENTS: frozenset[Role] = CHILD_AGENT | {"coordinator"}
SDK: frozenset[Role] = USER | {"kernel"}
ROOTS: frozenset[Role] = USER | {"coordinator"}
ANYONE = SDK | AGENTS


@dataclass(frozen=True)
class Caller:
    role: Role
    session_id: str | None
    """The session that the caller acts as. Only the user chooses it, and may omit it."""
    interface: str = "rest"
    """Recorded with each decision, for auditing."""


class Trait(Flag):
    NONE = 0
    READ_ONLY = auto()
    """Needs only the Jupyter authorizer's `read`, and has MCP's `readOnlyHint`."""
    REPEATABLE = auto()
    """The SDK resends it, like a call with an idempotency key, if the host dies mid-call."""
    MCP_REPEATABLE = auto()
    """`osorch mcp` resends it if the host dies mid-call."""
    DELEGATING = auto()
    """Not available to leaf sessions, such as reviewers."""
    SHOWS_TREE = auto()
    """Displays the session tree under the calling notebook cell."""
    SHOWS_PLAN = auto()
    """That tree includes the plan."""
    EMPTY_WITHOUT_STORE = auto()
    """Returns `[]` for a project that has no store, without starting a host."""


@dataclass(frozen=True, eq=False)
class Operation:
    """The docstring of its request model is its description."""

    name: str
    load_types: _TypeLoader
    callers: frozenset[Role]
    traits: Trait = Trait.NONE

    @cached_property
    def request(self) -> type[Model]:
        return self.load_types()[0]

    @property
    def result(self) -> Any:
        return self.load_types()[1]


_REPEAT, _MCP_REPEAT = Trait.REPEATABLE, Trait.MCP_REPEATABLE
_NESTED = Trait.DELEGATING
_READ = Trait.READ_ONLY | _REPEAT
_LIST = _READ | Trait.EMPTY_WITHOUT_STORE
_SPAWN = _NESTED | Trait.SHOWS_TREE
_SUPERVISE = _NESTED | _REPEAT | _MCP_REPEAT
_PLAN = Trait.SHOWS_TREE | Trait.SHOWS_PLAN

_TABLE = (
    Operation(
        "open_session", lambda: (delegation.OpenSession, results.OpenedSession), SDK, _REPEAT
    ),
    Operation("lend_credentials", lambda: (delegation.LendCredentials, None), USER, _REPEAT),
    Operation("delegate", lambda: (delegation.Delegate, Results), ANYONE, _SPAWN | _MCP_REPEAT),
    Operation("retry", lambda: (delegation.Retry, Results), SDK, _SPAWN),
    Operation("collect", lambda: (delegation.Collect, Results), ANYONE, _SUPERVISE),
    Operation(
        "progress", lambda: (delegation.WatchProgress, results.Progress), SDK, _NESTED | _READ
    ),
    Operation("children", lambda: (delegation.Children, Results), ANYONE, _SUPERVISE | _READ),
    Operation("stop_child", lambda: (delegation.StopChild, Results), ANYONE, _SUPERVISE),
    Operation("send_message", lambda: (delegation.SendMessage, results.Delivery), ANYONE, _NESTED),
    Operation("messages", lambda: (delegation.ReadMessages, list[results.Message]), SDK, _REPEAT),
    Operation(
        "delegation_stats",
        lambda: (delegation.DelegationStats, results.Stats),
        ANYONE,
        _SUPERVISE | _READ,
    ),
    Operation(
        "add_artifact", lambda: (artifacts.AddArtifact, ArtifactInfo), USER | AGENTS, _REPEAT
    ),
    Operation("get_artifact", lambda: (artifacts.GetArtifact, ArtifactInfo), ANYONE, _READ),
    Operation(
        "list_artifacts",
        lambda: (artifacts.ListArtifacts, list[ArtifactInfo]),
        ANYONE,
        _READ | _MCP_REPEAT,
    ),
    Operation("run_cell", lambda: (kernel_tools.RunCell, transcript.CellStatus), AGENTS),
    Operation("poll_cell", lambda: (kernel_tools.PollCell, transcript.CellStatus), AGENTS),
    Operation("write_file", lambda: (kernel_tools.WriteFile, ArtifactInfo), AGENTS),
    Operation(
        "submit_result", lambda: (kernel_tools.SubmitResult, results.Submission), CHILD_AGENT
    ),
    Operation("open_mcp", lambda: (mcp.OpenMcp, mcp.McpAccess), USER),
    Operation("revoke_mcp", lambda: (mcp.RevokeMcp, None), USER),
    Operation("read_artifact", lambda: (mcp.ReadArtifact, mcp.Excerpt), AGENTS, _READ),
    Operation("export", lambda: (provenance.Export, provenance.ExportSummary), USER, _REPEAT),
    Operation("rerun", lambda: (provenance.RerunExport, provenance.RerunResult), USER),
    Operation("why", lambda: (provenance.TraceArtifact, provenance.Lineage), USER, _READ),
    Operation("record_root", lambda: (provenance.RecordRoot, None), USER, _REPEAT),
    Operation("runs", lambda: (supervision.ListRuns, list[results.RunSummary]), USER, _LIST),
    Operation("tree", lambda: (supervision.GetTree, results.Tree), USER, _READ),
    Operation("show", lambda: (supervision.Show, results.SessionDetail), USER, _READ),
    Operation(
        "transcript", lambda: (supervision.ReadTranscript, transcript.Transcript), USER, _READ
    ),
    Operation("events", lambda: (supervision.ReadEvents, results.Events), USER, _READ),
    Operation("pending", lambda: (supervision.ListPending, list[Item]), USER, _LIST),
    Operation("decide", lambda: (supervision.Decide, Item), USER),
    Operation("answer", lambda: (supervision.Answer, Item), USER),
    Operation("status", lambda: (supervision.GetStatus, results.HostStatus), USER, _READ),
    Operation("doctor", lambda: (supervision.Doctor, results.Diagnosis), USER, _REPEAT),
    Operation("remove_run", lambda: (supervision.RemoveRun, results.FreedCounts), USER),
    Operation("gc", lambda: (supervision.CollectGarbage, results.FreedCounts), USER, _REPEAT),
    Operation("shutdown", lambda: (supervision.Shutdown, results.HostStatus), USER),
    Operation("set_plan_mode", lambda: (plans.SetPlanMode, plan_state.PlanState), USER, _REPEAT),
    Operation("draft_plan", lambda: (plans.DraftPlan, Results), USER, _PLAN),
    Operation("propose_plan", lambda: (plans.ProposePlan, Item), USER | AGENTS, _PLAN | _REPEAT),
    Operation("run_plan", lambda: (plans.RunPlan, plan_state.PlanResult), ROOTS, _PLAN),
    Operation("collect_plan", lambda: (plans.CollectPlan, plan_state.PlanResult), USER, _REPEAT),
    Operation(
        "watch_workflow", lambda: (plans.WatchWorkflow, plan_state.WorkflowProgress), USER, _REPEAT
    ),
    Operation("accept_partial", lambda: (plans.AcceptPartial, plan_state.PlanResult), USER),
    Operation("stop_plan", lambda: (plans.StopPlan, None), ROOTS),
    Operation("update_step", lambda: (plans.UpdateStep, list[plan_state.StepState]), ANYONE),
    Operation("plan_state", lambda: (plans.GetPlanState, plan_state.PlanState), USER, _READ),
    Operation("run_workers", lambda: (plans.RunWorkers, plan_state.TeamResult), ROOTS, _PLAN),
    Operation(
        "collect_workers", lambda: (plans.CollectWorkers, plan_state.TeamResult), ROOTS, _REPEAT
    ),
    Operation("use_connector", lambda: (plans.UseConnector, dict[str, Any]), CHILD_AGENT),
)
OPERATIONS = frozendict({operation.name: operation for operation in _TABLE})


@cache
def select_operations(trait: Trait) -> frozenset[str]:
    """Return the names of the operations that have `trait`."""
    return frozenset(operation.name for operation in _TABLE if trait in operation.traits)
