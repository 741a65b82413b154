"""A team's merge report and review report, as Markdown with the workers' text escaped."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from osorch.contracts.plan_state import Review, TeamState, WorkerPacket
from osorch.formats.notebook_writer import fence_text
from osorch.plans.prompts import format_list

MERGE_REPORT = "worker-merge-report.md"
REVIEW_REPORT = "worker-review-report.md"


def format_merge_report(
    state: TeamState,
    workers: Sequence[WorkerPacket],
    outputs: Sequence[str],
    response: str | None,
    gaps: Sequence[str],
) -> str:
    """`response` and `gaps` are those that the merge reported."""
    rows = (
        (worker.worker_id, worker.functional_role or "", worker.status, worker.confidence or "")
        for worker in workers
    )
    barrier = f"Barrier: {state.barrier}. Mode: {state.mode}. Adapter: {state.adapter}."
    conflict_count = sum(row.status == "conflict" for row in state.conflict_matrix)
    adjudications = _format_list(
        f"{row.topic}: {row.adjudication or 'not adjudicated; every position stands'}"
        for row in state.conflict_matrix
        if row.status == "conflict"
    )
    has_merge = state.barrier != "blocked"
    sections: dict[str, list[Any]] = {
        "Worker Status Table": [
            _format_table(("worker", "role", "status", "confidence"), rows),
            barrier,
            state.notes and _format_list(state.notes),
        ],
        "Accepted Worker Outputs": [
            _format_list(
                f"{worker.worker_id}: {', '.join(worker.artifacts_written) or 'no files'}"
                for worker in workers
                if worker.status == "passed"
            )
        ],
        "Rejected or Blocked Worker Outputs": [
            _format_list(
                f"{worker.worker_id} ({worker.status}): {' '.join(worker.blocking_issues)}"
                for worker in workers
                if worker.status in ("failed", "blocked")
            )
        ],
        "Conflict Summary": [
            f"Topics in conflict: {conflict_count} of {len(state.conflict_matrix)}.",
            state.conflict_matrix and f"### Conflict Matrix\n\n{_format_matrix(state)}",
        ],
        "Gap Summary": [_format_list([*state.gaps, *gaps])],
        "Controller Adjudication": [
            f"Policy: {state.policy}.",
            adjudications,
            response and fence_text(response),
        ],
        "Canonical Output Update Plan": [
            "Written only once the review accepts:"
            if has_merge
            else "The barrier allows no update.",
            has_merge and _format_list(outputs),
        ],
        "Final Review Request": [
            "Review the merge against the accepted outputs, and answer ACCEPT, REVISE or BLOCK."
            if has_merge
            else "There is no merge to review.",
            state.verdict and f"Verdict: {state.verdict}.",
        ],
    }
    parts = [f"## {name}\n\n" + _join_paragraphs(body) for name, body in sections.items()]
    return "\n\n".join(["# Worker Merge Report", *parts]) + "\n"


def format_review_report(state: TeamState, reviews: Sequence[Review], issues: Sequence[str]) -> str:
    parts = [
        "# Worker Review Report",
        f"Verdict: {state.verdict}.",
        issues and _format_list(issues),
    ]
    for review in reviews:
        author = (
            f"reviewer {review.reviewer_id}" if review.reviewer_id else "the host's checks alone"
        )
        parts += [
            f"## Round {review.round}: {review.verdict}, by {author}",
            _format_list(
                f"{item.source}, {'resolved' if item.resolved else item.severity}: {item.message}"
                for item in review.findings
            ),
        ]
    return _join_paragraphs(parts) + "\n"


def _join_paragraphs(parts: Iterable[Any]) -> str:
    return "\n\n".join(filter(None, parts))


def _format_matrix(state: TeamState) -> str:
    workers = list(dict.fromkeys(name for row in state.conflict_matrix for name in row.positions))
    rows = []
    for row in state.conflict_matrix:
        cells = {key: json.dumps(row.positions[key], ensure_ascii=False) for key in row.positions}
        rows.append([row.topic, row.status, *(cells.get(name, "") for name in workers)])
    return _format_table(("topic", "status", *workers), rows)


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_escape_inline, line))} |" for line in lines)


def _format_list(lines: Iterable[str]) -> str:
    return format_list(map(_escape_inline, lines)) or "None."


def _escape_inline(text: str) -> str:
    line = " ".join(text.split())
    line = line if len(line) <= 2000 else line[:2000] + "…"
    return re.sub(r"[\\`*\[\]<>|$&#~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
