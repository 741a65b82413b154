"""Lays out the lineage as a layered graph of inputs, children and outputs."""

from collections import defaultdict
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from statistics import fmean
from typing import Literal

from osorch.contracts.manifest import ArtifactRecord, Manifest, ValueSource
from osorch.formats.text import format_count, truncate_end

BOX_WIDTH, BOX_HEIGHT = 156, 40
_LANE_BREADTH = 10
_MAX_UNGROUPED = {"child": 8, "input": 6, "output": 3}
_MAX_GROUPS_PER_LAYER = 40
_MAX_HORIZONTAL_LAYERS = 5
_NOUNS = {"child": ("child", "children"), "input": ("input",), "output": ("file",)}


@dataclass(eq=False)
class Box:
    kind: Literal["input", "child", "output", "lane"]
    """A lane reserves space for an edge that crosses a layer."""
    label: str = ""
    detail: str = ""
    anchor: str | None = None
    has_warning: bool = False
    sources: dict[Box, Literal["data", "weak"]] = field(default_factory=dict)
    """The style of each incoming edge: `weak` for a delegation or a possible source."""
    count: int = 1
    layer: int = 0
    offset: float = 0
    """Its center, along its layer."""
    x: float = 0
    y: float = 0


@dataclass
class GraphLayout:
    boxes: list[Box]
    edges: list[tuple[str, str]]
    """The SVG path and CSS class of each edge."""
    width: float
    height: float


def build_layout(manifest: Manifest, anchors: dict[str, str]) -> GraphLayout | None:
    boxes = _build_boxes(manifest, anchors)
    try:
        for box in TopologicalSorter({box: box.sources for box in boxes}).static_order():
            box.layer = max((source.layer + 1 for source in box.sources), default=0)
    except CycleError:
        return None
    layer_count = max((box.layer + 1 for box in boxes), default=0)
    layers: list[list[Box]] = [[] for _ in range(layer_count)]
    for box in boxes:
        layers[box.layer].append(box)
    _group_boxes(layers)
    _add_lanes(layers)
    return _assign_coordinates(layers) if layers else None


def _build_boxes(manifest: Manifest, anchors: dict[str, str]) -> list[Box]:
    children = {}
    for child in manifest.children:
        detail = " · ".join(filter(None, [child.backend, child.model])) or "child"
        has_warning = bool(child.stale) or child.state != "completed"
        children[child.id] = Box("child", child.name, detail, anchors[child.id], has_warning)
    used_ids = {*(child.list_input_ids() + child.artifact_ids) for child in manifest.children}
    records = {artifact.id: artifact for artifact in manifest.artifacts if artifact.id in used_ids}
    artifacts = {key: _build_artifact_box(record, children) for key, record in records.items()}
    files: dict[str, Box] = {}

    def add_possible_sources(box: Box, sources: list[ValueSource]) -> None:
        for source in sources:
            if source.kind == "file":
                file = files.setdefault(source.reference, Box("input", source.reference, "read"))
                box.sources.setdefault(file, "weak")
            elif source_box := artifacts.get(source.reference) or children.get(source.reference):
                box.sources.setdefault(source_box, "weak")

    for artifact_id, box in artifacts.items():
        add_possible_sources(box, records[artifact_id].sources)
    parent_ids = {child.id: child.parent_id for child in manifest.children}
    for child in manifest.children:
        box = children[child.id]
        for artifact_id in child.list_input_ids():
            # An input from one of its own children would close a cycle.
            if parent_ids.get(records[artifact_id].session_id) != child.id:
                box.sources[artifacts[artifact_id]] = "data"
        if child.parent_id in children:
            box.sources[children[child.parent_id]] = "weak"
        for sources in child.frozen_parameters.values():
            add_possible_sources(box, sources)
    return [*files.values(), *artifacts.values(), *children.values()]


def _build_artifact_box(artifact: ArtifactRecord, children: dict[str, Box]) -> Box:
    detail = "stale" if artifact.stale else "withheld" if artifact.withheld else artifact.origin
    producer = children.get(artifact.session_id)
    return Box(
        "output" if producer else "input",
        artifact.name,
        {"added": "input", "record": "result"}.get(detail, detail),
        has_warning=artifact.stale,
        sources={producer: "data"} if producer else {},
    )


def _group_boxes(layers: list[list[Box]]) -> None:
    """Merge many boxes with the same sources into one, so that a sweep stays readable."""
    consumed = {*box.sources for layer in layers for box in layer}
    merged: dict[Box, Box] = {}
    for layer in layers:
        groups = defaultdict(list)
        for box in layer:
            box.sources = {merged.get(key, key): style for key, style in box.sources.items()}
            groups[box.kind, box.has_warning, box in consumed, frozenset(box.sources)].append(box)
        if len(groups) > _MAX_GROUPS_PER_LAYER:
            groups = defaultdict(list)
            for box in layer:
                groups[box.kind, box.has_warning, True, frozenset()].append(box)
        layer.clear()
        for (kind, has_warning, *_), members in groups.items():
            if len(members) <= _MAX_UNGROUPED[kind]:
                layer += members
                continue
            label = format_count(len(members), *_NOUNS[kind])
            names = truncate_end(", ".join(dict.fromkeys(box.label for box in members)), 200)
            group = Box(kind, label, names, members[0].anchor, has_warning)
            group.count, group.layer = len(members), members[0].layer
            for box in members:
                group.sources |= box.sources
                merged[box] = group
            layer.append(group)


def _add_lanes(layers: list[list[Box]]) -> None:
    """Route each edge through a lane in every layer that it crosses, so that no box hides it."""
    routes: dict[tuple[Box, str], list[Box]] = {}
    for box in [*layer for layer in layers]:
        sources, box.sources = box.sources, {}
        for source, style in sources.items():
            route = routes.setdefault((source, style), [source])
            while route[-1].layer < box.layer - 1:
                route.append(Box("lane", sources={route[-1]: style}, layer=route[-1].layer + 1))
                layers[route[-1].layer].append(route[-1])
            box.sources[route[box.layer - 1 - source.layer]] = style


def _assign_coordinates(layers: list[list[Box]]) -> GraphLayout:
    is_horizontal = len(layers) <= max(_MAX_HORIZONTAL_LAYERS, *map(len, layers))
    length, breadth = (BOX_WIDTH, BOX_HEIGHT) if is_horizontal else (BOX_HEIGHT, BOX_WIDTH)
    gap = 52 if is_horizontal else 30

    def get_pitch(box: Box) -> int:
        return (_LANE_BREADTH if box.kind == "lane" else breadth) + 12

    def orient_point(depth: float, offset: float) -> tuple[float, float]:
        return (depth, offset) if is_horizontal else (offset, depth)

    extent, edges = max(sum(map(get_pitch, layer)) for layer in layers), []
    for index, layer in enumerate(layers):
        layer.sort(key=lambda box: fmean([source.offset for source in box.sources] or [0]))
        cursor, depth = (extent - sum(map(get_pitch, layer))) / 2, 4 + index * (length + gap)
        for box in layer:
            box.offset, cursor = cursor + get_pitch(box) / 2, cursor + get_pitch(box)
            box.x, box.y = orient_point(depth, box.offset - breadth / 2)
            is_lane, bend = box.kind == "lane", depth - gap / 2
            for source, style in box.sources.items():
                depths = depth - gap, bend, bend, depth - 6, depth + (length if is_lane else -1)
                offsets = [source.offset] * 2 + [box.offset] * 3
                points = map(orient_point, depths, offsets, strict=True)
                path = "M{} C{} {} {} L{}".format(*(f"{x:.0f},{y:.0f}" for x, y in points))
                edges.append((path, style if is_lane else f"{style} arrow"))
    boxes = [box for layer in layers for box in layer if box.kind != "lane"]
    return GraphLayout(boxes, edges, *orient_point(len(layers) * (length + gap) - gap + 8, extent))
