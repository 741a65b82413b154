"""Reruns of agents' runs and of nested calls, with no model."""

import json
import os
import re
from pathlib import Path

import pytest
from causaldata import nhefs_complete

import osorch
from tests.backends.scripted import (
    ScriptedModel,
    build_backend_settings,
    call_tool,
    run_cell,
    submit_result,
)
from tests.projects import Project
from tests.provenance.studies import (
    add_text_file,
    get_executed_names,
    get_verdicts,
    index_children,
    read_manifest,
    run_osorch,
    run_papermill,
    write_file,
    write_notebook,
)

TERMS = (
    "C(sex) + C(race) + C(education) + C(exercise) + C(active) + age + I(age**2) + smokeintensity"
    " + I(smokeintensity**2) + smokeyrs + I(smokeyrs**2) + wt71 + I(wt71**2)"
)
CRUDE = """\
means = nhefs.groupby("qsmk").wt82_71.mean()
means.to_csv("means.csv")
means["quitters"]"""
IPW = """\
import numpy as np, statsmodels.formula.api as smf
from terms import TERMS
p = smf.logit("qsmk ~ " + TERMS, nhefs).fit(disp=False).predict()
y, a = nhefs.wt82_71, nhefs.qsmk
effect = np.average(y, weights=a / p) - np.average(y, weights=(1 - a) / (1 - p))
np.save("chances.npy", p)"""
STANDARDISED = f"""\
import matplotlib.pyplot as plt, statsmodels.formula.api as smf
fit = smf.ols("wt82_71 ~ qsmk + qsmk:smokeintensity + {TERMS}", nhefs).fit()
gains = fit.predict(nhefs.assign(qsmk=1)) - fit.predict(nhefs.assign(qsmk=0))
plt.hist(gains)
plt.savefig("gains.png")
plt.savefig("gains.pdf")"""


def build_agent_request(model, name, *steps, **fields):
    return {"name": name, "task": model.script(*steps).task, "backend": "model"} | fields


def test_study_of_three_agents_reruns_in_another_project_without_a_model(tmp_path, monkeypatch):
    for name in ("author", "colleague"):
        (tmp_path / name).mkdir()
    with ScriptedModel() as model, Project(tmp_path / "author") as author:
        agents, variables = build_backend_settings(["claude", "codex", "model"], model)
        author.configure(agents=agents)
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            session = author.connect()
            data = {"artifact_ids": [session.add(nhefs_complete.load_pandas().data, name="nhefs")]}
            terms = call_tool("write_file", path="terms.py", content=f"TERMS = {TERMS!r}")
            crude = run_cell(CRUDE), submit_result("means.diff().iloc[-1]")
            standardised = run_cell(STANDARDISED), submit_result("gains.mean()")
            results = session.delegate(
                [
                    build_agent_request(model, "crude", *crude, backend="claude", **data),
                    build_agent_request(
                        model,
                        "ipw",
                        terms,
                        run_cell(IPW),
                        submit_result("effect"),
                        backend="codex",
                        **data,
                    ),
                    build_agent_request(model, "standardised", *standardised, **data),
                ]
            )
            assert [result.error for result in results] == [None] * 3
            exported = session.export(tmp_path / "run")

    with Project(tmp_path / "colleague") as colleague:
        (colleague.path / ".osorch").mkdir()
        monkeypatch.chdir(colleague.path)
        monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(colleague.config))
        directory = exported.rename(colleague.path / "received")
        process = run_osorch("rerun", directory, "--json")
        # A child has one BLAS thread, and more would change the last digits in a stock kernel.
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
        standalone_runs = [
            run_papermill(directory / f"notebooks/{name}.ipynb") for name in ("crude", "ipw")
        ]
        plan_process, output = run_papermill(directory / "plan.ipynb", cwd=colleague.path)

    children = index_children(json.loads(process.stdout))
    assert process.returncode == 0, process.stdout
    estimates = [child["structured_output"] for child in children.values()]
    assert estimates == pytest.approx([2.5406, 3.4405, 3.5174], abs=5e-5)
    files = {
        item["filename"]: item["verdict"]
        for child in children.values()
        for item in child["artifacts"]
    }
    assert files.pop("terms.py") == "copied"
    assert files.pop("gains.pdf") in ("identical", "equivalent")
    assert files == dict.fromkeys(["means.csv", "chances.npy", "gains.png"], "identical")
    assert (plan_process.returncode, "3 of 3 executed" in output) == (0, True), plan_process.stderr
    for process, printed in standalone_runs:
        assert process.returncode == 0, process.stderr[-2000:]
        assert "structured output: identical" in printed
    record = (directory / read_manifest(directory)["sessions"][1]["record"]).read_text()
    assert "KeyError" in record


def export_nested_study(session, model):
    """Code that delegates to an agent that delegates to code, twice."""

    def start_inner(request):
        [stored] = set(re.findall(r"a_[0-9a-f]{14}", request.text.rpartition("half.txt")[0][-400:]))
        inner = {"name": "inner", "code": INNER, "artifact_ids": [stored], "parameters": {"k": 10}}
        aside = {"name": "aside", "code": "abs(j)", "parameters": {"j": 1}}
        return call_tool("delegate", requests=[inner, aside])

    middle = build_agent_request(
        model,
        "middle",
        run_cell("open('half.txt', 'w').write(str(doubled // 2))"),
        call_tool("add_artifact", path="half.txt"),
        start_inner,
        run_cell("import os\nos.remove('half.txt')\ntotal = inner_result + aside_result"),
        submit_result("total"),
        "The total is 41.",
    )
    outer = f"""if True:
        import osorch
        session = osorch.connect()
        doubled = session.add(2 * int(open("n.txt").read()), name="doubled")
        result = session.delegate({middle!r} | {{"artifact_ids": [doubled]}})
        fixed = session.delegate({{"name": "fixed", "code": "open('f', 'w').write('1000')"}})
    """
    outer = outer.replace("if True:\n        ", "").replace("\n        ", "\n").strip()
    outer += "\nresult.structured_output + int(fixed.artifacts['f'].load())"
    request = {
        "name": "outer",
        "code": outer,
        "artifact_ids": [add_text_file(session, "n.txt", "4")],
    }
    result = session.delegate(request)
    assert (result.error, result.structured_output) == (None, 1041)
    return session.export("run")


INNER = "k * int(open('half.txt').read())"


def test_nested_calls_resolve_to_the_record_and_execute_only_dependants(session, model):
    directory = export_nested_study(session, model)
    chain = {"outer", "middle", "inner"}

    unchanged = osorch.rerun(directory)
    new_input = osorch.rerun(directory, inputs={"n.txt": write_file("new", "5")})
    new_parameter = osorch.rerun(directory, {"k": 20})
    same_result = osorch.rerun(directory, {"j": -1})

    assert get_executed_names(unchanged) == chain | {"aside", "fixed"}
    assert set(get_verdicts(unchanged).values()) == {"identical"}
    for result, total in ((new_input, 1051), (new_parameter, 1081)):
        assert get_executed_names(result) == chain
        assert index_children(result)["outer"]["structured_output"] == total
        middle = index_children(result)["middle"]
        assert (middle["response_stale"], middle["unsupported_numbers"]) == (True, ["41"])
    assert (get_executed_names(same_result), set(get_verdicts(same_result).values())) == (
        {"aside"},
        {"identical"},
    )
    assert set(get_verdicts(osorch.rerun(new_input["path"])).values()) == {"identical"}
    for name in ("outer", "middle"):
        process, output = run_papermill(directory / f"notebooks/{name}.ipynb")
        assert (process.returncode, "output: identical" in output) == (0, True), process.stderr[
            -2000:
        ]


def test_parent_may_start_new_code_but_no_new_agent(session, model):
    code = """\
import osorch
requests = [{"code": f"{i} * 10"} for i in range(n)] + [{"task": "Think."}] * agents
sum(result.structured_output for result in osorch.connect().delegate(requests))"""
    session.delegate({"name": "parent", "code": code, "parameters": {"n": 2, "agents": 0}})
    directory = session.export("run")

    more = osorch.rerun(directory, {"n": 4})
    fewer = osorch.rerun(directory, {"n": 1})
    thinking = index_children(osorch.rerun(directory, {"agents": 1}))["parent"]

    assert (index_children(more)["parent"]["structured_output"], len(get_executed_names(more))) == (
        60,
        3,
    )
    assert list(get_verdicts(osorch.rerun(more["path"])).values()) == ["identical"] * 5
    assert [child["verdict"] for child in fewer["children"]] == ["different", "identical", "stale"]
    assert (thinking["verdict"], "calls no model" in thinking["reason"]) == ("failed", True)


def test_new_children_with_equal_requests_get_different_seeds(session):
    code = """\
import osorch
draws = osorch.connect().delegate([{"code": "import random; random.random()"}] * n)
len({result.structured_output for result in draws})"""
    session.delegate({"name": "parent", "code": code, "parameters": {"n": 1}})

    result = index_children(osorch.rerun(session.export("run"), {"n": 3}))

    assert (result["parent"]["structured_output"], len(result)) == (3, 4)


def test_nested_notebook_resolves_to_the_record(session):
    notebook = write_notebook(
        "n.ipynb", "open('result.json', 'w').write(str(k))", parameters="k = 1"
    )
    code = """\
import osorch
request = {"name": "inner", "notebook": "n.ipynb", "parameters": {"k": abs(j)}}
osorch.connect().delegate(request).structured_output"""
    inputs = [session.add(notebook)]
    session.delegate(
        {"name": "outer", "code": code, "parameters": {"j": 2}, "artifact_ids": inputs}
    )
    directory = session.export("run")

    same, other = (osorch.rerun(directory, {"j": j}) for j in (-2, 3))

    assert (get_executed_names(same), set(get_verdicts(same).values())) == (
        {"outer"},
        {"identical"},
    )
    assert index_children(other)["outer"]["structured_output"] == 3


def test_typed_result_is_stale_after_its_input_changes(session, model):
    data = {"artifact_ids": [add_text_file(session, "n.txt", "4")]}
    print_input = run_cell("print(open('n.txt').read())")
    session.delegate(
        [
            build_agent_request(model, "typed", print_input, submit_result("{'n': 4.1}"), **data),
            build_agent_request(model, "prose", print_input, "It is four.", **data),
        ]
    )
    directory = session.export("run")

    assert set(get_verdicts(osorch.rerun(directory)).values()) == {"identical"}
    result = osorch.rerun(directory, inputs={"n.txt": write_file("new", "5")})
    assert get_verdicts(result) == {"typed": "stale", "prose": "stale"}
    assert index_children(result)["typed"]["structured_output"] is None


def test_replay_restarts_and_reseeds_where_the_kernel_died(session, model):
    steps = [
        run_cell("import random\nbefore = random.random()\nopen('kept', 'w').write(str(before))"),
        run_cell("import os\nos._exit(1)"),
        run_cell("import random, time\nafter = random.random()"),
        call_tool("run_cell", code="waited = True\ntime.sleep(600)", timeout=1),
        call_tool("poll_cell", interrupt=True),
        submit_result(
            "['before' in globals(), after == float(open('kept').read()), waited, after]"
        ),
    ]
    result = session.delegate(build_agent_request(model, "unlucky", *steps))
    assert result.structured_output[:3] == [False, True, True]

    rerun = osorch.rerun(session.export("run"))

    assert get_verdicts(rerun) == {"unlucky": "identical"}
    assert len(rerun["warnings"]) == 2
    assert os.path.exists(Path(rerun["path"], "notebooks/replays/unlucky.ipynb"))


def test_nested_retry_resolves_to_the_recorded_attempt(session):
    code = """\
import osorch
session = osorch.connect()
first = session.delegate({"name": "inner", "code": "1 / 0"})
[first.status, session.retry(first).status]"""
    assert session.delegate({"name": "outer", "code": code}).structured_output == ["failed"] * 2

    result = osorch.rerun(session.export("run"))

    assert get_verdicts(result) == {"outer": "identical", "inner": "identical"}
    assert list(result["skipped"]) == ["inner"]
