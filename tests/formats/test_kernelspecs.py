import json

import pytest

from osorch.contracts.errors import KernelError
from osorch.formats.kernelspecs import read_kernelspec


def write_kernelspec(data_directory, spec):
    directory = data_directory / "kernels" / "Study"
    directory.mkdir(parents=True)
    (directory / "kernel.json").write_text(json.dumps(spec))
    return directory


def test_jupyter_path_has_priority_over_the_interpreters_prefix(tmp_path):
    python = str(tmp_path / "bin/python")
    directory = write_kernelspec(tmp_path / "share/jupyter", {"argv": ["{resource_dir}/run"]})
    write_kernelspec(tmp_path / "extra", {"argv": ["R"], "language": "R"})

    assert read_kernelspec("STUDY", python, {}).argv == [f"{directory}/run"]
    assert read_kernelspec("study", python, {"JUPYTER_PATH": f"{tmp_path}/extra"}).language == "r"


@pytest.mark.parametrize("spec", [[], {}, {"argv": []}, {"argv": [1]}, {"argv": ["a"], "env": 1}])
def test_a_malformed_kernelspec_is_reported(tmp_path, spec):
    write_kernelspec(tmp_path, spec)

    with pytest.raises(KernelError, match="unusable"):
        read_kernelspec("study", "python", {"JUPYTER_PATH": str(tmp_path)})
