"""The handler of each operation."""

from functools import partial

from osorch.host.dispatch import Handler
from osorch.host.mcp.endpoint import McpEndpoint
from osorch.host.mcp.excerpts import read_excerpt
from osorch.plans.assembly import Plans
from osorch.plans.policy import PlanModePolicy
from osorch.provenance.export.exporter import Exporter
from osorch.provenance.rerun.rerunner import Rerunner
from osorch.service.assembly import Service


def bind_handlers(
    service: Service[PlanModePolicy],
    exporter: Exporter,
    rerunner: Rerunner,
    plans: Plans,
    mcp: McpEndpoint,
) -> dict[str, Handler]:
    return {
        "open_session": service.runs.open_session,
        "lend_credentials": service.runs.register_credentials,
        "delegate": service.delegation.start_children,
        "retry": service.delegation.retry_children,
        "collect": service.delegation.collect_children,
        "progress": service.delegation.get_progress,
        "children": service.delegation.list_children,
        "delegation_stats": service.delegation.get_stats,
        "send_message": service.messaging.send_message,
        "messages": service.messaging.read_messages,
        "add_artifact": service.artifact_operations.add_artifact,
        "get_artifact": service.artifact_operations.get_artifact,
        "list_artifacts": service.artifact_operations.list_artifacts,
        "run_cell": service.kernel_tools.run_cell,
        "poll_cell": service.kernel_tools.poll_cell,
        "write_file": service.kernel_tools.write_file,
        "submit_result": service.kernel_tools.submit_result,
        "runs": service.views.list_runs,
        "tree": service.views.get_tree,
        "show": service.views.get_detail,
        "transcript": service.views.read_transcript,
        "events": service.views.read_events,
        "pending": service.decisions.list_pending,
        "answer": service.decisions.answer_question,
        "status": service.maintenance.get_status,
        "doctor": service.maintenance.diagnose_host,
        "remove_run": service.maintenance.remove_runs,
        "gc": service.maintenance.collect_garbage,
        "record_root": exporter.record_root,
        "export": exporter.export_run,
        "why": exporter.trace_artifact,
        "rerun": rerunner.rerun_export,
        # These three call the service's handler, and update the plans in the same commit.
        "decide": plans.manager.decide_item,
        "stop_child": plans.manager.stop_children,
        "shutdown": plans.manager.shut_down,
        "set_plan_mode": plans.operations.set_plan_mode,
        "draft_plan": plans.operations.draft_plan,
        "propose_plan": plans.operations.propose_plan,
        "run_plan": plans.operations.run_plan,
        "collect_plan": plans.operations.collect_plan,
        "watch_workflow": plans.operations.watch_workflow,
        "accept_partial": plans.operations.accept_partial,
        "stop_plan": plans.operations.stop_plan,
        "update_step": plans.operations.update_step,
        "plan_state": plans.operations.get_plan_state,
        "run_workers": plans.operations.run_workers,
        "collect_workers": plans.operations.collect_workers,
        "use_connector": plans.connectors.use_connector,
        "open_mcp": mcp.open_mcp,
        "revoke_mcp": mcp.revoke_mcp,
        "read_artifact": partial(read_excerpt, service.artifacts),
    }
