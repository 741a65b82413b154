"""Names of files and variables in a workspace."""

import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from osorch.contracts.errors import FieldError, InvalidRequest
from osorch.contracts.records import Binding
from osorch.contracts.results import ArtifactInfo
from osorch.formats.filenames import check_filename


def is_variable_name(name: str) -> bool:
    is_normalized = name == unicodedata.normalize("NFKC", name)
    return is_normalized and name.isidentifier() and not keyword.iskeyword(name)


def to_variable_name(name: str) -> str:
    identifier = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).strip("_")
    return identifier if is_variable_name(identifier) else f"child_{identifier}"


def to_directory_name(name: str) -> str:
    return (
        re.sub(r"[/\x00-\x1f]", "_", name).encode()[:200].decode(errors="ignore").strip(".") or "_"
    )


def bind_inputs(
    artifacts: Sequence[ArtifactInfo],
    renamed: Mapping[str, ArtifactInfo],
    get_producer_name: Callable[[ArtifactInfo], str | None],
) -> list[Binding]:
    """Bind artifacts by name. Duplicate filenames go in directories named for their producers."""
    distinct = {artifact.id: artifact for artifact in artifacts}.values()
    counts = Counter(artifact.filename for artifact in distinct)
    bindings = []
    for artifact in distinct:
        directory = get_producer_name(artifact) if counts[artifact.filename] > 1 else None
        name = f"{to_directory_name(directory)}/{artifact.name}" if directory else artifact.name
        bindings.append(bind_input(artifact, name))
    for name, artifact in renamed.items():
        try:
            bindings.append(bind_input(artifact, check_filename(name)))
        except InvalidRequest as error:
            raise FieldError("inputs", str(error)) from None
    _reject_overlaps(binding.filename for binding in bindings)
    return bindings


def bind_input(artifact: ArtifactInfo, name: str) -> Binding:
    suffix = artifact.filename.removeprefix(artifact.name)
    return Binding(
        artifact_id=artifact.id,
        filename=name if name.endswith(suffix) else name + suffix,
        variable=name if artifact.format and is_variable_name(name) else None,
    )


def _reject_overlaps(filenames: Iterable[str]) -> None:
    counts = Counter(filenames)
    for filename, count in counts.items():
        if count > 1 or any(
            str(directory) in counts for directory in PurePosixPath(filename).parents
        ):
            raise FieldError(
                "artifact_ids",
                f"Two inputs would both be at {filename!r}. "
                'Give one another name: "inputs": {NAME: ARTIFACT_ID}.',
            )
