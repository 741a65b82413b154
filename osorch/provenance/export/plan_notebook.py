"""Builds `plan.ipynb`: the study as a notebook that executes it again."""

import re
from collections.abc import Iterator
from graphlib import TopologicalSorter

from osorch.contracts.manifest import Manifest, SessionRecord
from osorch.formats import manifest_graph, programs
from osorch.formats.notebook_writer import (
    Notebook,
    NotebookCell,
    build_code_cell,
    build_markdown_cell,
    build_notebook,
    fence_text,
)
from osorch.kernels.languages import get_language
from osorch.rules.naming import is_variable_name

_METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}
_USAGE = """\
This notebook executes the study again, with no model, and compares each result with the recorded \
one. Children run confined, and in parallel where they are independent. It needs `osorch`.

```sh
papermill plan.ipynb out.ipynb                  # everything
papermill plan.ipynb out.ipynb -p NAME VALUE    # what depends on NAME, or on CHILD.NAME
```"""
_OPTIONS = """\
osorch_inputs = {}  # new content for inputs, as in {"data.csv": "path/to/new.csv"}
osorch_parameters = {}  # for any child, as in {"fit-1.alpha": 0.5}
osorch_network = False  # give the network to the children that had it
osorch_output = None  # where the new export goes; the default is beside this one
osorch_export = None  # this directory, if it is not found
"""
_MAX_CODE_LENGTH = 20_000


def escape_markdown(text: str) -> str:
    """Return Markdown that displays `text` literally, on one line."""
    return re.sub(r"[!-+:-@\[-`{-~]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def build_plan_notebook(manifest: Manifest) -> Notebook:
    question = [fence_text(manifest.question)] if manifest.question else []
    title = f"# {escape_markdown(manifest.name)}"
    cells = [
        build_markdown_cell("\n\n".join([title, *question, _USAGE])),
        build_code_cell(_build_parameters_source(manifest), tags=["parameters"]),
        *_build_root_cells(manifest),
        build_markdown_cell("## Execution"),
        build_code_cell("osorch_plan.run()"),
    ]
    children_by_parent = manifest_graph.group_by_parent(manifest)
    artifact_names = {artifact.id: artifact.name for artifact in manifest.artifacts}
    names_by_code: dict[str, str] = {}

    def add_subtree(child: SessionRecord, parent: SessionRecord | None) -> None:
        description = _describe_child(child, parent, artifact_names, names_by_code)
        cells.append(build_markdown_cell(description))
        if not child.not_replayed:
            cells.append(build_code_cell(f"osorch_plan.show({child.id!r})"))
        for grandchild in children_by_parent.get(child.id, ()):
            add_subtree(grandchild, child)

    for number, stage in enumerate(_group_into_stages(manifest), 1):
        suffix = f": {len(stage)} children in parallel" if len(stage) > 1 else ""
        cells.append(build_markdown_cell(f"## Stage {number}{suffix}"))
        for child in stage:
            add_subtree(child, None)
    cells += [build_markdown_cell("## Verdict"), build_code_cell("osorch_plan.conclude()")]
    return build_notebook(cells, _METADATA)


def _group_into_stages(manifest: Manifest) -> list[list[SessionRecord]]:
    """Put each child of the root one stage after its last dependency."""
    dependencies = manifest_graph.find_dependencies(manifest)
    numbers: dict[str | int, int] = {}
    for key in TopologicalSorter(dependencies).static_order():
        is_child = isinstance(key, str)
        numbers[key] = max(map(numbers.__getitem__, dependencies[key]), default=0) + is_child
    stages: list[list[SessionRecord]] = [[] for _ in range(max(numbers.values(), default=0))]
    for child in manifest.children:
        if child.id in numbers:
            stages[numbers[child.id] - 1].append(child)
    return stages


def _is_assignable(name: str) -> bool:
    return is_variable_name(name) and not name.startswith("osorch_")


def _build_parameters_source(manifest: Manifest) -> str:
    values = manifest_graph.get_parameters(manifest)
    lines = [
        f"{name} = ...  # each child's own\n"
        if value is ...
        else get_language("python").build_parameters_source({name: value}).partition("\n")[2]
        for name, value in values.items()
        if _is_assignable(name)
    ]
    names = {
        child.name for child in manifest.children if child.parameters or child.declared_parameters
    }
    child_names = sorted(filter(_is_assignable, names - values.keys()))
    constructor = (
        "\nimport osorch.notebook as osorch_notebook\n\n"
        f"osorch_plan = osorch_notebook.Plan({manifest.id!r}, globals(), {child_names!r})"
    )
    return "".join([*lines, "\n" * bool(lines), _OPTIONS, constructor])


def _build_root_cells(manifest: Manifest) -> Iterator[NotebookCell]:
    root, lines = manifest.root, []
    for artifact in (item for item in manifest.artifacts if item.session_id == root.id):
        paths = [source.reference for source in artifact.sources if source.kind == "file"]
        notes = [artifact.origin + ": the root computed it" * (artifact.origin == "frozen")]
        notes += [f"perhaps from {', '.join(paths[:10])}"] if paths else []
        notes += ["withheld"] if artifact.withheld else []
        lines.append(f"- {escape_markdown(artifact.name)} ({escape_markdown(', '.join(notes))})")
    if lines:
        yield build_markdown_cell("\n".join(["## Inputs", "", *lines]))
    if sources := programs.list_sources(root.steps):
        yield build_markdown_cell(
            f"## The {root.kind}'s own cells\n\nThey are not executed. What they computed and "
            "passed on is frozen: if its sources change, the children that use it are stale."
        )
        for source in sources:
            yield build_markdown_cell(fence_text(source), osorch={"root": True})


def _describe_child(
    child: SessionRecord,
    parent: SessionRecord | None,
    artifact_names: dict[str, str],
    names_by_code: dict[str, str],
) -> str:
    """`parent` is None for the root. `names_by_code` accumulates the code already displayed."""
    facts = [" ".join(filter(None, [child.backend, child.model])), f"seed {child.seed}"]
    if parent:
        facts.append(f"started by {parent.name}")
    if input_names := [artifact_names[binding.artifact_id] for binding in child.inputs]:
        facts.append(f"inputs {', '.join(input_names)}")
    facts += [f"{name} = {value!r:.80}" for name, value in child.parameters.items()]
    heading = f"{'####' if parent else '###'} {escape_markdown(child.name)}"
    paragraphs = [heading, escape_markdown("; ".join(facts))]
    if child.task:
        paragraphs.append(fence_text(child.task))
    code = "\n\n".join(source.strip("\n") for source in programs.list_sources(child.steps))
    if child.not_replayed:
        paragraphs.append(f"Not executed again. {escape_markdown(child.not_replayed)}")
    elif code in names_by_code:
        paragraphs.append(f"Its code is that of {escape_markdown(names_by_code[code])}.")
    elif code:
        names_by_code[code] = child.name
        paragraphs.append(fence_text(code[:_MAX_CODE_LENGTH]))
        if len(code) > _MAX_CODE_LENGTH:
            paragraphs.append(f"The rest is in {escape_markdown(child.notebook or '')}.")
    return "\n\n".join([*paragraphs, *map(escape_markdown, child.caveats)])
