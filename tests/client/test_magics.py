import random
from pathlib import Path

import pandas as pd
import pytest

import osorch
from tests.client.helpers import SLEEP_CODE, run_cell


def test_delegate_passes_variables_and_files_and_loads_outputs(shell):
    Path("data").mkdir()
    Path("data/n.txt").write_text("3")
    frame = pd.DataFrame({"a": pd.Categorical([1, 2])})
    shell.push({"frame": frame, "word": "$x {y}"})
    run_cell(
        shell,
        "%%delegate -i frame,word -i data/n.txt -o head -o repeated\n"
        "head = frame.head(1)\nrepeated = word * int(open('data/n.txt').read())\n'ignored'",
    )
    pd.testing.assert_frame_equal(shell.user_ns["head"], frame.head(1))
    assert shell.user_ns["repeated"] == "$x {y}" * 3


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%time x = 5\n333", 5),
        ('%%time\nx = len(\'a\\n\' + """b""")\n333', 3),
        ("%%capture\nx = 5\n333", 5),
        ("%%bash --out x\necho 5", "5\n"),
        ("open('m.py', 'w').write('x = 5')\n%run m.py", 5),
        ("open('m.py', 'w').write('x = 5')\nfrom m import *\n333", 5),
        ("def f():\n    global x\n    x = 5\nf(); 333", 5),
        ("exec('x = 5')\n333;", 5),
        ("for x in range(6): pass", 5),
        ("x = 5\n!true", 5),
        ("x = 5\ndel x\n333", 333),
        ("if False:\n    x = 5\n333;  # hidden", 333),
        ("%%time\n333", 333),
        ("{'x': 5}", {"x": 5}),
    ],
)
def test_output_is_the_variable_if_it_exists_else_the_last_expression(shell, code, expected):
    result = run_cell(shell, f"%%delegate -o x\n{code}")
    assert shell.user_ns["x"] == expected, result


def test_input_changed_in_place_is_loaded_and_the_last_expression_is_shown(shell, shared_project):
    shell.push({"frame": pd.DataFrame({"y": range(20)})})
    result = run_cell(
        shell, "%%delegate -i frame -o frame\nframe['z'] = frame.y * 2\nframe.z.sum()"
    )
    assert shell.user_ns["frame"].shape == (20, 2)
    assert "last expression: np.int64(380)" in repr(result)
    assert "np.int64(380)" in result._repr_html_()
    run_cell(shell, "%%delegate -o x\n%%time\nx = 5\n333")
    run_cell(shell, "%export_run run")
    rerun = shared_project.run_cli("rerun", Path("run").absolute())
    assert rerun.returncode == 0, rerun.stdout


def test_missing_or_unchanged_output_variable_is_reported(shell, capsys):
    shell.push({"items": [2, 1]})
    result = run_cell(shell, "%%delegate -o a,b\na = 1\n2")
    assert (shell.user_ns["a"], shell.user_ns["b"]) == (1, result)
    assert "No value for b" in capsys.readouterr().err
    run_cell(shell, "%%delegate -o y\nx = 1")
    assert "has no such variable" in capsys.readouterr().err
    run_cell(shell, "%%delegate -o x\nx = 1\nopen('result.json', 'w').write('2')")
    assert "wrote a result.json" in capsys.readouterr().err
    run_cell(shell, "%%delegate -i items -o items\nitems.sort(reverse=True)\nitems[:1]")
    assert "did not change this variable" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("sorted(items)", [1, 2]),
        ("limit = max(items); print(items)\n[n for n in items if n < limit]", [1]),
        ("last = items.pop()\n[last]", [2]),
        ("items.sort(reverse=True)", [2, 1]),
        ("items[0] = 2\nitems[:1]", [2, 1]),
    ],
)
def test_an_input_named_by_o_is_replaced_by_the_last_value_unless_changed(shell, cell, expected):
    shell.push({"items": [2, 1]})

    run_cell(shell, f"%%delegate -i items -o items\n{cell}")

    assert shell.user_ns["items"] == expected


def test_each_returns_a_list_of_last_expressions_with_distinct_seeds(shell):
    shell.push({"tens": [10, 20]})
    results = run_cell(shell, "%%delegate --each a=tens --each b=[1, 2] --seed 5 -o sums\na + b")
    assert shell.user_ns["sums"] == [11, 12, 21, 22]
    assert len({result.seed for result in results}) == 4
    assert len(run_cell(shell, "%children")) == 4


def test_failed_child_leaves_no_stale_value(shell, capsys):
    shell.push({"x": "old", "xs": "old"})
    failed = run_cell(shell, "%%delegate -o x\nx = 1 / 0")
    assert shell.user_ns["x"] == failed
    run_cell(shell, "%%delegate --each n=0,2 -o xs\n1 / n")
    assert (shell.user_ns["xs"][0].status, shell.user_ns["xs"][1]) == ("failed", 0.5)
    assert "No value for xs: 'n=0' failed." in capsys.readouterr().err


def test_input_is_retained_when_the_child_that_outputs_it_fails(shell):
    shell.push({"items": [1]})
    with pytest.raises(osorch.Conflict, match="items still holds the input"):
        run_cell(shell, "%%delegate -i items -o items\nitems = items[5]")
    run_cell(shell, "%%delegate -i items -o items\nitems[0] += 1")
    assert shell.user_ns["items"] == [2]


def test_collect_loads_the_outputs_of_no_wait_calls(shell):
    shell.push({"x": "old"})
    run_cell(shell, "%%delegate --no-wait --name quick -o x\nx = None")
    assert shell.user_ns["x"] != "old"
    run_cell(shell, f"%%delegate --timeout 0 --name slow\n{SLEEP_CODE}")
    assert run_cell(shell, "%stop_child slow --reason 'too slow'").status == "cancelled"
    assert [result.status for result in run_cell(shell, "%collect")] == ["completed", "cancelled"]
    assert shell.user_ns["x"] is None


def test_collect_loads_variables_again_after_a_restart(shell):
    run_cell(shell, "%%delegate --name early -o total\n'superseded'")
    run_cell(shell, "%%delegate --name sums --each n=1,2 -o total,mine\ntotal = n + 1; mine = n")
    run_cell(shell, "%%delegate -o other\n7")
    shell.reset()
    shell.run_line_magic("reload_ext", "osorch")
    shell.push({"mine": "assigned since"})

    run_cell(shell, "%collect early")
    assert "total" not in shell.user_ns
    run_cell(shell, "%collect sums[n=2]")
    assert (shell.user_ns["total"], shell.user_ns["mine"]) == ([2, 3], "assigned since")
    assert "other" not in shell.user_ns
    run_cell(shell, "%collect")
    assert shell.user_ns["other"] == 7


def test_sweep_name_resolves_to_its_latest_children(shell):
    run_cell(shell, "%%delegate --name slow --each n=[1]\nn")
    assert [result.value for result in run_cell(shell, "%collect slow")] == [1]
    run_cell(shell, f"%%delegate --no-wait --name slow --each n=1,2\n{SLEEP_CODE}")
    assert [result.status for result in run_cell(shell, "%stop_child slow")] == ["cancelled"] * 2
    run_cell(shell, "%%delegate --name slow\n3")
    assert run_cell(shell, "%collect slow").value == 3


def test_the_magics_and_connect_share_a_run_until_a_fresh_one(shell):
    run_cell(shell, "%%delegate --name first\n1")
    assert [child.name for child in osorch.connect().children()] == ["first"]
    osorch.connect(fresh=True)
    assert run_cell(shell, "%children") == []


@pytest.mark.parametrize("task", ["Is {x} above $x, and isn't it odd?", "Compare a -- b (twice"])
def test_a_task_reaches_the_host_unchanged(shell, task):
    shell.push({"x": 1})
    sent_requests = []
    session = osorch.connect()
    session.delegate = lambda requests, **options: sent_requests.extend(requests) or 1 / 0
    shell.run_cell(f"%delegate --backend any {task}")
    shell.run_cell(f"%%delegate --backend any\n{task}\n")
    assert [request["task"] for request in sent_requests] == [task, task]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%delegate -i absent\n1", "no such variable, and no such file"),
        ("%%delegate -i print_\n1", "-i print_: The builtin"),
        ("%%delegate --each m=ols,ridge\n1", "NameError"),
        ("%%delegate --each m=[]\n1", "no values"),
        ("%%delegate -o y --each n=range(3) * 2\nn", "in parentheses"),
        ("%%delegate -o x y\nx = y = 1", "belongs to no option"),
        ("%collect --timeout 1 --timeout 2", "--timeout is repeated"),
        ("%plan --off --run", "cannot be combined"),
        ("%delegate --name a", "Pass a task"),
    ],
)
def test_invalid_line_raises_with_its_cause_and_starts_nothing(shell, cell, message):
    shell.push({"print_": print})
    with pytest.raises(osorch.InvalidRequest, match=message):
        run_cell(shell, cell)
    assert run_cell(shell, "%children") == []


def test_export_run_takes_the_whole_run_or_the_children_named(shell, shared_project):
    def count_notebooks(directory):
        assert shared_project.run_cli("verify", Path(directory).absolute()).returncode == 0
        return len(list(Path(directory).glob("notebooks/*.ipynb")))

    shell.push({"kept": run_cell(shell, "%%delegate --name 'première $x'\n1")})
    run_cell(shell, "%%delegate --name second\n2")

    run_cell(shell, "%export_run 'my {run} é'")
    run_cell(shell, "%export_run ~/by-variable kept")
    run_cell(shell, "%export_run by-name 'première $x'")

    directories = ["my {run} é", Path.home() / "by-variable", "by-name"]
    assert [
        count_notebooks(directory) - count_notebooks("by-name") for directory in directories
    ] == [1, 0, 0]
    with pytest.raises(osorch.NotFound, match="absent"):
        run_cell(shell, "%export_run none absent")


WORDS = """
-i -o --each --seed --name --timeout --kernel --reason --permission --no-wait --reuse -- = , - x
absent n=[1] n=x n=() n=[{1}] n=[1e999] x,x -1 nan 1e99 99999999999999999999 '' ' ( ] é \0 \ud800 ~x
"""


def test_random_arguments_succeed_or_raise_invalid_request(shell):
    shell.push({"x": [1]})
    generator = random.Random(8)
    for _ in range(400):
        magic = generator.choice(["delegate"] * 3 + ["collect", "stop_child", "children"])
        line = " ".join(generator.choices(WORDS.split(), k=generator.randint(1, 3)))
        # Here a task would only label the cell, so most lines get an option first.
        line = f"{generator.choice(WORDS.split()[:9])} {line}"
        try:
            if magic == "delegate":
                shell.run_cell_magic(magic, line, "1")
            else:
                shell.run_line_magic(magic, line)
        except osorch.InvalidRequest as error:
            assert str(error), line
