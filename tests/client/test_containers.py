import copy
from types import SimpleNamespace

import pytest

from osorch.client.containers import ArtifactsByName, NamedList


def test_named_list_is_indexed_by_position_id_or_latest_name():
    first, second = (SimpleNamespace(id=id, name="fit") for id in ("a", "b"))
    elements = NamedList([first, second])
    assert (elements[0], elements["a"], elements["fit"]) == (first, first, second)
    assert elements[1:]["fit"] is second
    with pytest.raises(KeyError, match="absent"):
        elements["absent"]


def test_artifact_map_falls_back_to_filenames():
    frame = SimpleNamespace(name="data", filename="data.parquet")
    array = SimpleNamespace(name="data", filename="data.npy")
    artifacts = ArtifactsByName([frame, array])
    assert list(artifacts) == ["data", "data.npy"]
    assert artifacts["data.parquet"] is artifacts.get("data.parquet") is frame
    assert "data.parquet" in artifacts and artifacts.get("absent") is None
    assert ArtifactsByName(artifacts) == copy.deepcopy(artifacts) == artifacts
