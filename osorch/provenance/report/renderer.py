"""Renders `report.html`: one page for a co-author, which needs no network and no scripts."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from osorch.contracts.manifest import ArtifactRecord, ChildComparison, Manifest, SessionRecord
from osorch.formats import text, units
from osorch.formats.manifest_graph import group_by_parent
from osorch.provenance.report import formatting, graph
from osorch.provenance.report.previews import PreviewBuilder, Previews

REPORT_FILE = "report.html"
_MAX_OPEN_CARDS = 24
_MAX_PARAMETER_COLUMNS, _MAX_RESULT_COLUMNS = 4, 9
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,  # mypy cannot check the attributes that templates read.
)
for module in (formatting, text, units):
    _TEMPLATES.filters |= inspect.getmembers(module, inspect.isfunction)


@dataclass
class ChildCard:
    child: SessionRecord
    anchor: str
    depth: int
    results: dict[str, Any]
    input_names: list[str]
    files: list[ArtifactRecord]
    previews: Previews
    comparison: ChildComparison | None

    @property
    def is_typed(self) -> bool:
        return self.child.structured_output_origin == "typed"


def write_report(directory: Path, manifest: Manifest) -> None:
    cards, rerun = list(_build_cards(directory, manifest)), manifest.rerun
    # A rerun has the times of two runs, and a reused child those of another.
    timed_children = [] if rerun else [child for child in manifest.children if not child.reused]
    times = [time for child in timed_children for time in (child.started, child.ended) if time]
    page = _TEMPLATES.get_template("page.html").render(
        manifest=manifest,
        cards=cards,
        by_id={card.child.id: card for card in cards},
        artifacts={artifact.id: artifact for artifact in manifest.artifacts},
        is_collapsed=len(cards) > _MAX_OPEN_CARDS,
        states=Counter(child.state.value for child in manifest.children),
        verdicts=Counter(comparison.verdict for comparison in rerun.children) if rerun else {},
        cautions=_find_cautions(manifest, cards),
        result_tables=list(_build_result_tables(cards)),
        usages=[session.usage for session in manifest.sessions],
        start_time=min(times, default=0),
        elapsed=max(times, default=0) - min(times, default=0),
        layout=graph.build_layout(manifest, {card.child.id: card.anchor for card in cards}),
        box_size=(graph.BOX_WIDTH, graph.BOX_HEIGHT),
    )
    (directory / REPORT_FILE).write_text(page, encoding="utf-8", errors="replace")


def _build_cards(directory: Path, manifest: Manifest) -> Iterator[ChildCard]:
    """Yield the children in pre-order."""
    artifacts = {artifact.id: artifact for artifact in manifest.artifacts}
    comparisons = {item.session: item for item in manifest.rerun.children} if manifest.rerun else {}
    children_by_parent, preview_builder = group_by_parent(manifest), PreviewBuilder(directory)
    numbers = {child.id: number for number, child in enumerate(manifest.children, 1)}

    def visit_children(parent_id: str, depth: int) -> Iterator[ChildCard]:
        for child in children_by_parent.get(parent_id, ()):
            files, output = [artifacts[key] for key in child.artifact_ids], child.structured_output
            # The names under which the child received its inputs tell a sweep's files apart.
            names = {item.artifact_id: item.variable or item.filename for item in child.inputs}
            input_ids = dict.fromkeys(child.list_input_ids())
            yield ChildCard(
                child,
                f"child-{numbers[child.id]}",
                depth,
                {} if output is None else dict(formatting.flatten_value(output)),
                [names.get(input_id, artifacts[input_id].name) for input_id in input_ids],
                files,
                preview_builder.build_previews(child, files),
                comparisons.get(child.id),
            )
            yield from visit_children(child.id, depth + 1)

    return visit_children(manifest.root.id, 0)


def _find_cautions(manifest: Manifest, cards: list[ChildCard]) -> dict[str, list[ChildCard]]:
    disputed_ids = {
        *review.reviewed
        for review in manifest.reviews
        if not all(finding.resolved for finding in review.findings)
    }
    outdated_ids = {*review.reviewed for review in manifest.reviews if review.stale}
    predicates: dict[str, Callable[[ChildCard], object]] = {
        "Did not complete": lambda card: card.child.state != "completed",
        "Came out differently in this rerun": lambda card: (
            card.comparison and card.comparison.verdict == "different"
        ),
        "Stale, since an input has changed": lambda card: card.child.stale,
        "Prose written about earlier inputs": lambda card: card.child.response_stale,
        "Result typed in, not computed": lambda card: card.is_typed,
        "Figures in the prose that nothing computed": lambda card: card.child.unsupported_numbers,
        "Review findings left open": lambda card: card.child.id in disputed_ids,
        "Changed since it was reviewed": lambda card: card.child.id in outdated_ids,
        "Cannot be replayed faithfully": lambda card: card.child.caveats,
    }
    cautions = {label: list(filter(predicate, cards)) for label, predicate in predicates.items()}
    return {label: matches for label, matches in cautions.items() if matches}


def _build_result_tables(
    cards: list[ChildCard],
) -> Iterator[tuple[list[str], list[str], list[ChildCard]]]:
    """Yield the parameter columns, result columns and rows of children with equal result keys."""
    groups = defaultdict(list)
    for card in cards:
        groups[frozenset(card.results)].append(card)
    for keys, rows in groups.items():
        if keys and len(rows) > 1:
            varying_names = [
                name
                for name in {**card.child.parameters for card in rows}
                if len({repr(card.child.parameters.get(name)) for card in rows}) > 1
            ]
            result_names = list(rows[0].results)[:_MAX_RESULT_COLUMNS]
            yield varying_names[:_MAX_PARAMETER_COLUMNS], result_names, rows
