"""A small run with a child in every state. Its agents follow a script."""

from contextlib import contextmanager

from tests.backends.scripted import (
    Hold,
    ScriptedModel,
    build_backend_settings,
    call_tool,
    run_cell,
    submit_result,
)
from tests.plans import plans
from tests.projects import Project

ENDLESS = "import time; print('resampling', flush=True); time.sleep(600)"
FIGURE = """\
import matplotlib.pyplot as plt, numpy as np, pandas as pd

draws = pd.DataFrame({"change": np.random.default_rng().normal(3.4, 0.5, 400)})
draws["above_3"] = draws.change > 3
draws.change.hist(bins=30, grid=False, figsize=(4.5, 2.2))
plt.savefig("draws.png", bbox_inches="tight"); plt.show()
display(draws.head(3))
draws.to_csv("draws.csv"); draws.to_parquet("draws.parquet")
{"mean": round(draws.change.mean(), 3)}"""


@contextmanager
def open_agent_project(directory):
    with ScriptedModel() as model, Project(directory) as project:
        agents, variables = build_backend_settings("model", model)
        project.configure(agents=agents, max_running=8)
        project.variables |= variables
        project.model = model
        yield project


def build_agent_request(model, name, *steps, **fields):
    return {"name": name, "task": model.script(*steps).task, "backend": "model", **fields}


def build_network_requester(model, name, child_name, *steps):
    """Return an agent whose child requests network access, and so waits for approval."""
    request = {"name": child_name, "code": "'fetched'", "permission_profile": "network"}
    return build_agent_request(model, name, call_tool("delegate", requests=[request]), *steps)


def build_state_requests(model, artifact_id):
    question = {"target": "parent", "kind": "question", "message": "Include light smokers?"}
    check_steps = [
        run_cell("weights = [1 / p for p in (0.9, 0.6, 0.4)]"),
        submit_result("{'largest': max(weights)}"),
    ]
    return [
        {"name": "figure", "code": FIGURE, "artifact_ids": [artifact_id]},
        {"name": "bootstrap", "code": ENDLESS, "budget": {"seconds": 300}},
        {"name": "sensitivity", "code": "frame = {}\nframe['wt71']"},
        build_agent_request(
            model, "positivity", *check_steps, "The largest weight is 2.5.", budget={"tokens": 5000}
        ),
        build_network_requester(model, "literature", "fetch-abstracts", Hold(), Hold()),
        build_agent_request(
            model, "subgroups", call_tool("send_message", **question), "I will wait.", "Done."
        ),
    ]


def build_plan():
    """Return a plan whose first track blocks in its second step until it receives a message."""
    stepping_code = (
        "import osorch\nme = osorch.connect()\nme.update_step('fit')\n"
        "me.update_step('check', 'running')\nme.messages(timeout=None)\n1"
    )
    review = {"code": plans.build_verdict("REVISE", "Positivity fails."), "max_corrections": 0}
    return plans.build_plan(
        [plans.build_track("crude", stepping_code, steps=plans.build_steps("fit", "check"))],
        [plans.build_track("weighted", "10 + 2", needs=["crude"], review=review)],
    )


def build_team():
    claims = {"a": {"effect": 3.4, "n": 1566}, "b": {"effect": 2.5, "n": 1566}}
    return {
        "workers": [
            plans.build_track(name, repr({"claims": values})) for name, values in claims.items()
        ]
    }
