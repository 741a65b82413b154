import pytest

from osorch import InvalidRequest
from osorch.client.environment import capture_environment


def test_children_inherit_scientific_variables_and_no_secrets(monkeypatch):
    inherited = {
        "CONDA_PREFIX": "/env",
        "R_LIBS": "/r",
        "TOKENIZERS_PARALLELISM": "0",
        "LAB_DATA": "/d",
    }
    excluded = {
        "JUPYTER_TOKEN": "t",
        "CONDA_TOKEN": "t",
        "LAB_API_KEY": "k",
        "CONDA_CHANNEL_ALIAS": "https://ada:password@example.org",
        "UNRELATED": "x",
    }
    for name, value in (inherited | excluded).items():
        monkeypatch.setenv(name, value)
    variables = capture_environment(["LAB_*"])["variables"]
    assert inherited.items() <= variables.items()
    assert not excluded.keys() & variables.keys()
    with pytest.raises(InvalidRequest, match="LAB_API_KEY looks like a secret"):
        capture_environment(["LAB_API_KEY"])
