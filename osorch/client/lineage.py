"""The chain from an artifact back to the inputs, as data and as text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict, cast

from osorch.client import text
from osorch.contracts.results import Origin
from osorch.formats.text import truncate_middle

_MAX_SOURCE_LENGTH = 4000
_ROOT_ORIGINS = {"frozen": "a frozen input, which the root computed", "module": "the root's module"}
_CHILD_ORIGINS = {"authored": "authored, not computed, by", "record": "the result of"}


class _ArtifactFields(TypedDict):
    """The keys that a link shares with the manifest's artifact."""

    id: str
    name: str
    filename: str
    version: int
    sha256: str
    origin: Origin
    stale: bool
    cell: int | None
    kernel: str | None
    seed: int | None


class LineageLink(_ArtifactFields):
    child: str | None
    backend: str | None
    model: str | None
    parameters: dict[str, Any]
    source: str | None
    children: list[str]
    inputs: list[str]
    may_come_from: list[str]


class LineageText(str):
    """The chain as text. `chain` has it as JSON data."""

    chain: list[LineageLink]

    def __repr__(self) -> str:
        return str(self)


def trace_lineage(manifest: Mapping[str, Any], artifact_id: str) -> LineageText:
    """Return the artifact, then each transitive input once.

    `manifest` is JSON data, because the SDK must work without pydantic.
    """
    artifacts = {artifact["id"]: artifact for artifact in manifest["artifacts"]}
    sessions = {session["id"]: session for session in manifest["sessions"]}
    chain, visited_ids = [_build_link(artifacts[artifact_id], sessions)], {artifact_id}
    for link in chain:
        new_ids = [input_id for input_id in link["inputs"] if input_id not in visited_ids]
        chain += [_build_link(artifacts[input_id], sessions) for input_id in new_ids]
        visited_ids.update(new_ids)
    filename_counts = Counter(link["filename"] for link in chain)
    labels = {link["id"]: link["filename"] for link in chain}
    for link in chain:
        if link["child"] and filename_counts[link["filename"]] > 1:
            labels[link["id"]] += f" of {link['child']}"
    printed_sources: set[str] = set()
    blocks = ("\n".join(_format_link(link, labels, printed_sources)) for link in chain)
    lineage = LineageText(text.escape_controls("\n\n".join(blocks)))
    lineage.chain = chain
    return lineage


def _build_link(artifact: Mapping[str, Any], sessions: Mapping[str, Any]) -> LineageLink:
    session, sources = sessions[artifact["session"]], artifact["sources"]
    cells = {step["number"]: step["source"] for step in session["steps"] if step["kind"] == "cell"}
    calls = (step for step in session["steps"] if step.get("from_kernel"))
    children = [sessions[child_id] for call in calls for child_id in call["children"]]
    input_ids = [*artifact["inputs"], *(*child["artifacts"] for child in children)]
    input_ids += [source["reference"] for source in sources if source["kind"] == "artifact"]
    return LineageLink(
        **cast(_ArtifactFields, {key: artifact[key] for key in _ArtifactFields.__annotations__}),
        child=session["name"] if session["parent"] else None,
        backend=session["backend"],
        model=session["model"],
        parameters=session["parameters"],
        source=None if artifact["cell"] is None else cells.get(artifact["cell"]),
        children=[child["name"] for child in children],
        inputs=[key for key in dict.fromkeys(input_ids) if key != artifact["id"]],
        may_come_from=[
            source["reference"] if source["kind"] == "file" else "the results of earlier children"
            for source in sources
            if source["kind"] != "artifact"
        ],
    )


def _format_link(
    link: LineageLink, labels: Mapping[str, str], printed_sources: set[str]
) -> Iterator[str]:
    stale = ", stale" * link["stale"]
    yield f"{link['filename']} (version {link['version']}, sha256 {link['sha256'][:12]}{stale})"
    if link["child"] is None:
        yield f"  {_ROOT_ORIGINS.get(link['origin'], 'an input, which the root added')}"
    else:
        backend = " ".join(filter(None, [link["backend"], link["model"]]))
        cell = "" if link["source"] is None else f" in cell {link['cell']}"
        yield (
            f"  {_CHILD_ORIGINS.get(link['origin'], 'computed by')} {link['child']} ({backend})"
            f"{cell}, with seed {link['seed']} in kernel {link['kernel']}"
        )
    if assignments := [f"{name}={value!r:.80}" for name, value in link["parameters"].items()]:
        yield f"  parameters: {', '.join(assignments)}"
    if link["source"] in printed_sources:
        yield "    | (the same code as above)"
    elif link["source"]:
        printed_sources.add(link["source"])
        source = truncate_middle(link["source"].strip("\n"), _MAX_SOURCE_LENGTH)
        yield from (f"    | {line}" for line in source.splitlines())
    relations = {
        "from": [labels[input_id] for input_id in link["inputs"]],
        "with the results of": link["children"],
        "perhaps from": link["may_come_from"],
    }
    yield from (f"  {label}: {', '.join(names)}" for label, names in relations.items() if names)
