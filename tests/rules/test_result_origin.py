"""Distinguishes typed results and unsupported numbers from computed ones."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osorch.rules.result_origin import classify_origin, find_unsupported_numbers
from tests.rules.entries import build_authored_entry, build_cell_entry


@pytest.mark.parametrize(
    ("source", "expression"),
    [
        ("", "4.1"),
        ("", "{'effect': float('4.1')}"),
        ("", "dict(effect=np.float64(4.1), n=len(frame))"),
        ("", "{'effect': 4.1 + 0 * fit.params[0]}"),
        ("", "json.loads('{\"effect\": 4.1}')"),
        ("x = 4.1", "{'effect': x}"),
        ("x: float = 4.1\ny = x", "round(y, 3)"),
        ("x = 4.1003", "round(x, 1)"),
        ("x, n = 4.1, len(frame)", "[x, n]"),
        ("out = {'n': len(frame)}\nout['effect'] = 4.1", "out"),
        ("out = {}\nout.update(effect=4.1)", "out"),
        ("out = []\nfor v in [4.1]:\n    out.append(v)", "out"),
        ("def effect():\n    return 4.1", "effect()"),
        ("try:\n    x = fit()\nexcept Exception:\n    x = 4.1", "x"),
        ("%matplotlib inline\nx = 4.1\n!ls", "x"),
        ("t = pd.DataFrame({'effect': [4.1]})", "t.iloc[0].to_dict()"),
        ("x = 4.1\nprint(x)\nplt.axvline(x)", "x"),
        (
            "with open('r.json', 'w') as f:\n    json.dump({'e': 4.1}, f)",
            "json.load(open('r.json'))",
        ),
        ("Path('r.txt').write_text('4.1')", "float(Path('r.txt').read_text())"),
        ('%%writefile r.json\n{"e": 4.1}', "json.load(open('r.json'))"),
        ("x <- 4.1\nout <- list(effect = as.numeric(x))", "out$effect"),
        ("fit <- lm(y ~ x, data = d)\nx <- c(4.1)", "list(effect = x)"),
    ],
)
def test_literal_is_typed_after_any_pass_through(source, expression):
    assert classify_origin(expression, [build_cell_entry(source)], {"effect": 4.1}) == "typed"
    assert classify_origin(expression, [build_cell_entry(source)]) == "typed"


@pytest.mark.parametrize(
    ("source", "expression", "value"),
    [
        ("x = 6 * 7", "{'x': x}", {"x": 42}),
        ("x = 4.1\nx = frame.y.mean()", "x", 3.44),
        ("x = frame.y.mean()", "{'method': 'IPW', 'level': 0.95, 'effect': round(x, 2)}", [3.44]),
        ("B = 500\nd = [draw() for _ in range(B)]", "{'B': B, 'se': np.std(d)}", [500, 0.5]),
        ("total = 0\nfor v in data:\n    total += v", "total", 12),
        ("best = 4.1\nfor v in data:\n    best = min(best, v)", "best", 3.44),
        ("if p < 0.05:\n    word = 'yes'\nelse:\n    word = 'no'", "word", "yes"),
        ("out = {'a': 4.1, 'b': fit()}", "out['b']", 3.44),
        ("out = []\nfill(out)", "out", [3]),
        ("out = {}\ndef fill():\n    out['e'] = fit()\nfill()", "out", {"e": 3.44}),
        ("out = None\n%run analysis.py", "out", 3.44),
        ("", "{'who': 'age 65+', 'e': fit()}", {"who": "age 65+", "e": 3.44}),
        ("", "sum([1, 2, 3])", 6),
        ("", "len(open('data.csv').read())", 7),
        ("", "pd.read_csv('data.csv')", {"$artifact": "result.parquet"}),
        ("", "alpha", 0.3),
        ("x <- 4.1\nx <- mean(d$y)", "list(effect = x)", 3.44),
    ],
)
def test_computed_value_is_not_typed(source, expression, value):
    assert classify_origin(expression, [build_cell_entry(source)], value) == "computed"


def test_authored_file_is_typed_until_computed_from_or_rewritten():
    file, expression = build_authored_entry("r.json"), "json.load(open('r.json'))"
    assert classify_origin(expression, [file]) == "typed"
    assert (
        classify_origin(
            "d['e']", [file, build_cell_entry(f"d = {expression}")], 4.1, {"a": '{"e": 4.1}'}
        )
        == "typed"
    )
    assert classify_origin(f"np.mean({expression})", [file], 2.5, {"a": "[2, 3]"}) == "computed"
    assert (
        classify_origin(expression, [file, build_cell_entry("analyse()", files=["r.json"])])
        == "computed"
    )
    module = [build_authored_entry("known.py"), build_cell_entry("import known")]
    assert classify_origin("known.EFFECT", module, 4.1, {"a": "EFFECT = 4.1"}) == "typed"
    assert (
        classify_origin("known.fit()", module, 3.44, {"a": "def fit(): return d.mean()"})
        == "computed"
    )


FITTED = [
    build_cell_entry(
        "print(fit())", "3.4405 [2.408, 4.473] n=1566 share 0.2573 slope -0.0312 p 1.23e-05"
    )
]


@pytest.mark.parametrize(
    "prose",
    [
        "The effect is 3.4 kg (95% CI 2.4 to 4.5), or 3.44 or 3.441.",
        "3.4 (95% bootstrap CI: 2.41-4.47; 2.4\u20134.5), at the 5% level, p < 0.001.",
        "Of 1,566 people (about 1,600; over 1500; 1.6k), 25.7% or 26 percent quit.",
        "The slope is \u22120.03, or -0.031: a fall of 0.031, or 3.1%.",
        "p = 1.2e-5, or 1.2 \u00d7 10⁻⁵, or $1.23 \\times 10^{-5}$, or 0.000012.",
        "From 1971 to 1982 (1971\u201382), on 2024-03-15 at 14:05, with pandas 2.2.1.",
        "1. First\n2) Second\n## 3.1 Third\n- see Table 7 and Figure 8.2 [9].",
        "wt82_71, COVID-19, H1N1, run-4.7, fit_77.csv, a 2x2 table, 3D, the 97.5th percentile.",
        "I fitted 7 models, and the interval excludes 0. Der Effekt ist 3,44 kg.",
    ],
)
def test_matching_and_incidental_numbers_are_not_flagged(prose):
    assert find_unsupported_numbers(prose, FITTED) == []


@pytest.mark.parametrize(
    ("prose", "flagged"),
    [
        ("It is 4.1 kg (95% CI 2.4 to 4.5).", ["4.1"]),
        ("It is **4.1**, _4.2_, `4.3`, 4.4kg and 4.6.", ["4.1", "4.2", "4.3", "4.4", "4.6"]),
        ("It is 3.45, 3.40 or 3.5.", ["3.45", "3.40", "3.5"]),
        ("It is -3.44, and the slope +0.03.", ["-3.44", "+0.03"]),
        ("From 2.4\u20135.5, and 2.1-4.5.", ["5.5", "2.1"]),
        ("95% of them quit, and 27.5% did not.", ["95%", "27.5%"]),
        ("Of 1,600 people, n = 1985 gained 7 kg.", ["1,600", "1985", "7"]),
        ("p = 1.2e-6, or p = 0.04, in 2.5 million.", ["1.2e-6", "0.04", "2.5"]),
        ("| IPW | 4.1 |\n- 4.2 in all\n4.3 kg. Model 2: 4.7", ["4.1", "4.2", "4.3", "4.7"]),
        ("Der Effekt ist 4,1 kg.", ["4,1"]),
    ],
)
def test_unsupported_numbers_are_flagged_as_written(prose, flagged):
    assert find_unsupported_numbers(prose, FITTED) == flagged


@pytest.mark.parametrize(
    "echo",
    [
        build_cell_entry("print(4.1)", "4.1"),
        build_cell_entry("x = 4.1\nprint(f'effect {x:.2f}')", "effect 4.10"),
        build_cell_entry("print('the effect is 4.1')", "the effect is 4.1"),
        build_cell_entry("x = 4.1003\nprint('%.1f' % x)", "4.1"),
        build_cell_entry("!echo 4.1", "4.1"),
        build_cell_entry("print(open('notes.md').read())", "4.1"),
        build_cell_entry("cat('effect', 4.1, '\\n')", "effect 4.1"),
        build_cell_entry(
            "oops(4.1)", outputs=[{"output_type": "error", "traceback": ["oops(4.1)"]}]
        ),
    ],
)
def test_printed_literal_is_not_evidence(echo):
    assert find_unsupported_numbers(
        "3.4, or 4.1", [*FITTED, build_authored_entry("notes.md"), echo]
    ) == ["4.1"]


def test_inputs_settings_and_other_results_are_evidence():
    prose, entries = (
        "Not 4.1 but 7.25, by 500 draws.",
        [build_cell_entry("[draw() for _ in range(500)]")],
    )
    assert find_unsupported_numbers(prose, entries) == ["4.1", "7.25"]
    assert not find_unsupported_numbers(
        prose, entries, inputs=["Is it 4.1?"], values=[{"x": [7.2501]}]
    )


@given(st.floats(2, 1e6), st.integers(1, 6), st.sampled_from(["f", "e"]), st.sampled_from([1, -1]))
def test_number_is_supported_at_any_precision_but_a_different_one_is_not(
    size, digits, notation, sign
):
    entries, text = (
        [build_cell_entry("print(fit())", repr(sign * size))],
        f"{sign * size:,.{digits}{notation}}",
    )
    assert find_unsupported_numbers(f"It is {text}.", entries) == []
    other = f"{sign * size * 1.3:,.{digits}{notation}}"
    assert find_unsupported_numbers(f"It is {other}.", entries) == [other]


@settings(max_examples=300)
@given(st.text("0123456789.,-+e%x ()[]{}=<'\n\\_$", max_size=40))
def test_arbitrary_text_raises_no_error(text):
    assert classify_origin(text, [build_cell_entry(text, text)], text) in ("typed", "computed")
    assert all(
        number.rstrip("%") in text
        for number in find_unsupported_numbers(text, [build_cell_entry(text)])
    )
