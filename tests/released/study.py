"""The root script of the frozen runs. `write_fixtures.py` executes it under the release.

Arguments: a JSON file with each agent's task, and the JSON file to write the seeded requests to.
"""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import osorch

SEEDED_CODE = {
    "random": """\
import random
[random.random(), random.randrange(10**9), random.sample(range(100), 5)]""",
    "numpy-global": """\
import numpy as np
[np.random.random(3).tolist(), np.random.randint(10**9, size=3).tolist()]""",
    "default-rng": """\
import numpy as np
[np.random.default_rng().integers(10**9, size=2).tolist() for _ in range(4)]""",
    "forked-workers": """\
import multiprocessing
import numpy as np

def draw_integers():
    return [int(np.random.default_rng().integers(10**9)) for _ in range(2)]

context = multiprocessing.get_context("fork")
queue = context.SimpleQueue()
draws = {"before": draw_integers(), "workers": []}
for _ in range(3):
    worker = context.Process(target=lambda: queue.put(draw_integers()))
    worker.start()
    draws["workers"].append(queue.get())
    worker.join()
draws | {"after": draw_integers()}""",
    # The default_rng() call shows whether importing SciPy consumed one of the child's streams.
    "scipy-rvs": """\
import numpy as np
from scipy import stats
{
    "uniform": stats.uniform.rvs(size=3).tolist(),
    "binomial": stats.binom.rvs(1000, 0.5, size=3).tolist(),
    "default_rng": int(np.random.default_rng().integers(10**9)),
}""",
    "pandas-sample": """\
import pandas as pd
rows = pd.DataFrame({"row": range(100)})
[rows.sample(5).row.tolist(), rows.row.sample(5, replace=True).tolist()]""",
}
SET_ORDER_CODE = "list({f'item-{index}' for index in range(12)})"
VALUES_CODE = """\
{
    "frame": frame.assign(effect=frame.effect * 2),
    "series": series + 1,
    "array": array.T.copy(),
    "settings": settings,
}"""
DIRECTORY_CODE = """\
from pathlib import Path
Path("tables/nested").mkdir(parents=True)
Path("tables/joined.txt").write_text(open("raw/a.txt").read() + open("raw/b/c.txt").read())
Path("tables/nested/size.txt").write_text(str(len(open("reference.txt").read())))
open("reference.txt").read().split()"""
SCALE_CODE = """\
import random
from units import to_milligrams
total = to_milligrams(sum(map(int, open("doses.txt").read().split()))) * factor
open("total.txt", "w").write(str(total))
print("total", total)
[total, random.randrange(10**9)]"""
NESTED_CODE = """\
import osorch
inner_code = "import random\\n[base**2, random.randrange(10**9)]"
requests = [
    {"name": f"inner-{base}", "code": inner_code, "parameters": {"base": base}, "seed": base}
    for base in (3, 4)
]
[result.value for result in osorch.connect().delegate(requests)]"""
ESCALATING_CODE = """\
import osorch
request = {"name": child_name, "code": "6 * 7", "permission_profile": "network"}
osorch.connect().delegate(request).status"""
TEAM = {
    "topic": "doses",
    "files": ["doses.txt"],
    "workers": [
        {
            "id": worker_id,
            "parameters": {"start": start},
            "code": "doses = open('doses.txt').read().split()[start:]\n"
            "{'claims': {'total': sum(map(int, doses))}}",
        }
        for worker_id, start in [("all_rows", 0), ("last_rows", 2)]
    ],
    "merge": {
        "code": "totals = [r['claims']['total'] for r in (all_rows_result, last_rows_result)]\n"
        "open('totals.txt', 'w').write(str(totals))\n{'totals': totals}",
        "output_artifacts": ["results/[topic]/totals.txt"],
    },
    "final_review": {
        "code": "{'verdict': 'ACCEPT' if open('work/totals.txt').read() else 'BLOCK'}"
    },
}


def build_plan(reviewer_task, digits):
    count_track = {
        "id": "count",
        "steps": [{"id": "read", "title": "Count the doses"}],
        "code": "len(open('doses.txt').read().split())",
        "review": {"code": "{'verdict': 'REVISE', 'findings': [f'Only {result} doses.']}"},
    }
    sum_track = {
        "id": "sum",
        "code": "sum(map(int, open('doses.txt').read().split()))",
        "review": {"task": reviewer_task, "backend": "model"},
    }
    mean_track = {
        "id": "mean",
        "parameters": {"digits": digits},
        "code": "mean = round(sum_result / count_result, digits)\n"
        "open('mean.txt', 'w').write(str(mean))\nmean",
    }
    return {
        "task_summary": "The mean dose",
        "desired_outputs": ["mean.txt"],
        "files": ["doses.txt"],
        "phases": [
            {"id": "measure", "delegations": [count_track, sum_track]},
            {"id": "report", "synthesis": True, "delegations": [mean_track]},
        ],
    }


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} is false after {timeout_seconds} s"
        time.sleep(0.05)
    return value


def delegate_seeded_requests(session):
    cases = {
        name: {"request": {"name": name, "code": code, "seed": 100 + index}, "variables": {}}
        for index, (name, code) in enumerate(SEEDED_CODE.items())
    }
    for name, variables in [("set-order", {}), ("set-order-4242", {"PYTHONHASHSEED": "4242"})]:
        request = {"name": name, "code": SET_ORDER_CODE, "seed": 1}
        cases[name] = {"request": request, "variables": variables}
    for case in cases.values():
        with mock.patch.dict(os.environ, case["variables"]):
            case["value"] = session.delegate(case["request"]).value
    return cases


def delegate_data_requests(session):
    frame = pd.DataFrame(
        {
            "arm": pd.Categorical(["low", "high", "low"], ["low", "high"], ordered=True),
            "effect": [2.5, np.nan, 6.25],
            "visits": pd.array([1, None, 3], dtype="Int64"),
            "time": pd.date_range("2020-01-01", periods=3, tz="UTC"),
        },
        index=pd.Index(["a", "b", "c"], name="patient"),
    )
    frame.attrs["unit"] = "kg"
    series = pd.Series([1, 2, 3], index=pd.date_range("2020-01-01", periods=3), name=7)
    parameters = {"series": series, "array": np.arange(6, dtype="float32").reshape(2, 3)}
    settings = {"large": 2**70, "text": "naïve", "nested": [None, True, {"rate": 0.1}]}
    values = [session.add(frame, name="frame"), session.add(settings, name="settings")]
    session.delegate(
        {"name": "values", "code": VALUES_CODE, "artifact_ids": values, "parameters": parameters}
    )
    files = [session.add("raw"), session.add("reference.txt", copy=False)]
    session.delegate(
        {"name": "directory", "code": DIRECTORY_CODE, "artifact_ids": files, "outputs": ["tables"]}
    )
    doses = session.add("doses.txt")
    scale = session.delegate(
        {"name": "scale", "code": SCALE_CODE, "artifact_ids": [doses], "parameters": {"factor": 2}}
    )
    session.delegate(
        {
            "name": "notebook",
            "notebook": "analysis.ipynb",
            "artifact_ids": [scale.artifacts["total.txt"]],
            "parameters": {"offset": 5},
        }
    )
    return values[0]


def delegate_supervised_requests(session, tasks, frame):
    request = {"name": "agent", "task": tasks["agent"], "backend": "model", "artifact_ids": [frame]}
    agent = session.delegate(request | {"output_schema": {"type": "object"}}, wait=False)
    session.answer(wait_until(session.pending)[0], "In kg.")
    assert session.collect(agent).status == "completed"

    session.delegate({"name": "parent", "code": NESTED_CODE})
    for child_name, decide in [("approved", session.approve), ("denied", session.deny)]:
        request = {"name": f"{child_name}-parent", "parameters": {"child_name": child_name}}
        parent = session.delegate(request | {"code": ESCALATING_CODE}, wait=False)
        decide(wait_until(session.pending)[0], f"The request is {child_name}.")
        session.collect(parent)

    session.retry(session.delegate({"name": "failed", "code": "raise ValueError('no data')"}))
    code = """\
import osorch, time
open("partial.txt", "w").write("partial")
osorch.connect().send_message("parent", "Started.")
time.sleep(600)"""
    stopped = session.delegate({"name": "stopped", "code": code}, wait=False)
    assert session.messages(timeout=60)
    session.stop_child(stopped, "The result is not required.")


def main(tasks_path, cases_path):
    tasks = json.loads(Path(tasks_path).read_text())
    with osorch.connect(name="study") as session:
        cases = delegate_seeded_requests(session)
        delegate_supervised_requests(session, tasks, delegate_data_requests(session))
        assert session.run_workers(TEAM).verdict == "ACCEPT"
        for digits in (1, 3):
            session.approve(session.propose_plan(build_plan(tasks["reviewer"], digits)))
            assert session.run_plan().status == "incomplete"
        session.export("exports/study")

    with osorch.connect(name="follow-up", fresh=True) as session:
        assert session.delegate(cases["random"]["request"], reuse=True).reused
        code = "import osorch\nosorch.connect().send_message('parent', 'Unread.').outcome"
        session.delegate({"name": "sender", "code": code})
        phases = [{"id": "only", "delegations": [{"id": "answer", "code": "6 * 7"}]}]
        session.propose_plan({"task_summary": "A plan that awaits approval", "phases": phases})

    # A separate run, so that only its export requires R.
    with osorch.connect(name="r", fresh=True) as session:
        request = {"name": "r-sample", "kernel": "ir", "seed": 11, "parameters": {"size": 4}}
        request["code"] = "sample(1000, size)"
        value = session.delegate(request).value
        cases["r-sample"] = {"request": request, "variables": {}, "value": value}
        session.export("exports/r")
    Path(cases_path).write_text(json.dumps(cases))


if __name__ == "__main__":
    main(*sys.argv[1:])
