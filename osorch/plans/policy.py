"""Plan Mode, which implements the service's `WorkPolicy`, and the operations of each agent role."""

from osorch.contracts.errors import Conflict
from osorch.contracts.operations.table import Caller, Operation
from osorch.contracts.results import PARKED, TERMINAL, Node
from osorch.plans.workflow import WorkflowRegistry
from osorch.rules.lifecycle import ChildEvent
from osorch.service.lifecycle import Lifecycle

PLANNER_ROLE = "planner"
_PLANNER_OPERATIONS = {"propose_plan", "send_message", "read_artifact", "list_artifacts"}
_PLAN_MODE_DOCUMENTS = "plan_mode"


class PlanModePolicy:
    def __init__(self, workflows: WorkflowRegistry, lifecycle: Lifecycle) -> None:
        self.workflows, self._lifecycle = workflows, lifecycle
        self._store, self._tree = workflows.store, workflows.tree

    def is_enabled(self, root_id: str) -> bool:
        return bool(self._store.documents.find_document(root_id, _PLAN_MODE_DOCUMENTS, "", bool))

    def set_enabled(self, root: Node, enabled: bool) -> None:
        if enabled != self.is_enabled(root.id):
            self._store.documents.put_document(root.id, _PLAN_MODE_DOCUMENTS, "", enabled)
            self._tree.record_event(root, "orchestrator.plan.mode_changed", on=enabled)

    def must_wait(self, node: Node) -> bool:
        if node.role == PLANNER_ROLE or not self.is_enabled(node.root_id):
            return False
        plan = self.workflows.find_workflow(node.root_id)
        return not (plan and plan.is_approved)

    def check_may_work(self, node: Node) -> None:
        if not self.must_wait(node):
            plan = self.workflows.find_workflow(node.id) if node.kind == "coordinator" else None
            has_turn = not plan or plan.status not in ("approved", "running", "blocked")
            if not has_turn and self.is_enabled(node.id):
                raise Conflict(
                    "The plan's tracks belong to children. Call run_plan: it returns with "
                    "your_steps when it is your turn."
                )
        elif not node.parent_id or node.state in TERMINAL:
            raise Conflict(
                "Plan Mode is on, and nothing runs until the current version of a plan is "
                "approved. Propose one or wait for the user, who can also turn Plan Mode off."
            )
        elif node.agent:
            if node.state not in PARKED:
                self._lifecycle.handle_event(node, ChildEvent.USER_ASKED)
            raise Conflict("The plan waits for approval. End your turn: you will be told to go on.")
        # Running code cannot be parked here, so its new children are parked instead.

    def is_offered(self, caller: Caller, operation: Operation) -> bool:
        """A child agent is offered only the operations that its role requires."""
        if caller.role != "agent":
            return True
        node = self._tree.get_caller_session(caller)
        assignment = self._store.sessions.get_spec(node.id).assignment
        if assignment.role == PLANNER_ROLE:
            return operation.name in _PLANNER_OPERATIONS
        match operation.name:
            case "update_step":
                return bool(assignment.plan and assignment.plan.steps)
            case "use_connector":
                return bool(assignment.connectors)
            case "write_file" | "add_artifact":
                return assignment.role != "reviewer"
        return operation.name != "propose_plan"
