"""osorch in a JupyterLab that has another assistant. `.ci/compatibility` installs and runs this."""

import os
import sys

from tests.backends.scripted import ScriptedModel, build_backend_settings, submit_result
from tests.client.test_study import execute_cells
from tests.install.environments import Environment, get_child_prefix

SERVER_EXTENSIONS = {
    "jupyter-ai": "jupyter_ai_acp_client",
    "notebook-intelligence": "notebook_intelligence",
}


def test_both_load_and_children_run_in_the_labs_environment(project):
    lab = Environment(os.environ["LAB_ENVIRONMENT"])
    neighbour = SERVER_EXTENSIONS[os.environ["NEIGHBOUR"]]
    with ScriptedModel() as model:
        agents, keys = build_backend_settings("model", model)
        project.configure(agents=agents)
        project.variables |= keys | {"OSORCH_HOST_PYTHON": sys.executable}
        lab.assert_osorch_is_enabled(project)
        with lab.create_lab_server(project) as server:
            assert get_child_prefix(server) == lab.prefix
            assert server.http.get("osorch/api/openapi.json").is_success
            script = model.script(submit_result("{'product': len('abcdef') * 7}"))
            kernel = server.http.post("api/kernels", json={}).json()["id"]
            ask = f"%delegate --backend model -o found {script.task}"
            assert (
                execute_cells(kernel, "%load_ext osorch", ask, "print(found)")
                == "{'product': 42}\n"
            )
    assert f"{neighbour} | extension was successfully loaded" in server.log.read_text()
