"""A setting either takes effect or is rejected with its file, the cause and a hint."""

import pytest

from osorch import InvalidRequest
from osorch.host import config

JSON_FILE, PYTHON_FILE = "jupyter_osorch_config.json", "jupyter_osorch_config.py"
VALID_JSON = '{"Osorch": {"max_depth": 1}}'
VALID_PYTHON = "c.Osorch.max_depth = 1"


@pytest.fixture
def load_files(tmp_path, monkeypatch):
    directories = [str(tmp_path), str(tmp_path / "system")]
    monkeypatch.setattr(config, "jupyter_config_path", lambda: directories)

    def write_and_load(contents, encoding="utf-8"):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content, encoding)
        return config.load_settings()

    return write_and_load


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (JSON_FILE, '{"osorch": {"max_depth": 1}}', "'osorch' is not the section 'Osorch'"),
        (JSON_FILE, '{"max_depth": 1}', "'max_depth' is not the section"),
        (JSON_FILE, '{"Osorch.max_depth": 1}', "'Osorch.max_depth' is not the section"),
        (JSON_FILE, '{"Osorch": {}, "Osorch": {}}', "'Osorch' is duplicated"),
        (JSON_FILE, '{"Osorch": {"agent_budget": {"turns": 1, "turns": 2}}}', "duplicated"),
        (JSON_FILE, '{"Osorch": {"agent_budget.turns": 1}}', "not as a dotted key"),
        (JSON_FILE, '{"Osorch": {"Max_depth": 1}}', "no setting 'Max_depth'"),
        (JSON_FILE, '{"Osorch": {"max_depth": 0}}', "Osorch.max_depth: Input should be"),
        (JSON_FILE, '{"Osorch": {"max_depth": 1.5}}', "Osorch.max_depth: Input should be"),
        (JSON_FILE, '{"Osorch": {"isolation": false}}', "Osorch.isolation: Input should be"),
        (JSON_FILE, '{"Osorch": [1]}', "not a mapping"),
        (JSON_FILE, "[]", "top level is a list"),
        (JSON_FILE, '{"Osorch": {},}', "cannot be read"),
        (PYTHON_FILE, "c.OSorch.max_depth = 1", "'OSorch' is not the section"),
        (PYTHON_FILE, "c.osorch.max_depth = 1", "'osorch' is not the section"),
        (PYTHON_FILE, "c.max_depth = 1", "'max_depth' is not the section"),
        (PYTHON_FILE, "max_depth = 1", "assigns the variable max_depth"),
        (PYTHON_FILE, "Osorch = {'max_depth': 1}", "assigns the variable Osorch"),
        (PYTHON_FILE, "c.Osorch.agent_budget.turns = 1", "dotted key"),
        (PYTHON_FILE, "c.Osorch.max_depth == 1", "never assigned"),
        (PYTHON_FILE, "c.Osorch.max_depth: 1", "Replace `:` with `=`"),
        (PYTHON_FILE, f"{VALID_PYTHON}\nc.Osorch.max_depth = 2", "duplicated on lines 1 and 2"),
        (PYTHON_FILE, "c.Osorch.agent_budget = {'turns': 1, 'turns': 2}", "duplicated"),
        (
            PYTHON_FILE,
            f"import traitlets.config as t\nc = t.Config()\n{VALID_PYTHON}",
            "get_config",
        ),
        ("jupyter_server_config.py", VALID_PYTHON, "Move them to"),
        ("jupyter_lab_config.json", VALID_JSON, "Move them to"),
        ("jupyter_config.py", VALID_PYTHON, "Move them to"),
        ("jupyter_server_config.d/limits.json", VALID_JSON, "Move them to"),
        ("osorch_config.json", VALID_JSON, "Move them to"),
        ("jupyter_osorch_config.yaml", "Osorch:\n  max_depth: 1", "Move them to"),
    ],
)
def test_ineffective_setting_is_rejected(load_files, tmp_path, name, content, message):
    with pytest.raises(InvalidRequest, match=message) as raised:
        load_files({name: content})
    assert str(tmp_path / name) in str(raised.value)


def test_conflict_between_python_and_json_files_is_rejected(load_files):
    with pytest.raises(InvalidRequest, match="max_depth is set in both"):
        load_files({JSON_FILE: VALID_JSON, PYTHON_FILE: "c.Osorch.max_depth = 2"})


@pytest.mark.parametrize(
    "contents",
    [
        {JSON_FILE: '{"version": 1, "Osorch": {"max_depth": 1}}'},
        {JSON_FILE: VALID_JSON, f"system/{JSON_FILE}": '{"Osorch": {"max_depth": 2}}'},
        {JSON_FILE: VALID_JSON, "jupyter_osorch_config.old.json": VALID_JSON},
        {JSON_FILE: VALID_JSON, "jupyter_lab_config.py": f"# {VALID_PYTHON}\nraise SystemExit"},
        {JSON_FILE: VALID_JSON, "jupyter_server_config.json": "{"},
        {PYTHON_FILE: "c = get_config()\nmax_depth = 1\nc.Osorch.max_depth = max_depth"},
        {PYTHON_FILE: "c.Osorch.max_depth = 2\nif True:\n    c.Osorch.max_depth = 1"},
        {PYTHON_FILE: "c.Osorch.max_depth = 2\nc.Osorch.max_depth = c.Osorch.max_depth - 1"},
        {PYTHON_FILE: "load_subconfig('osorch_site.py')", "osorch_site.py": VALID_PYTHON},
    ],
)
def test_valid_files_take_effect(load_files, contents):
    assert load_files(contents).max_depth == 1


def test_update_extends_the_default_value(load_files):
    budget = load_files({PYTHON_FILE: "c.Osorch.agent_budget.update({'turns': 5})"}).agent_budget
    assert (budget.turns, budget.children) == (5, 1000)


def test_update_extends_the_value_of_a_later_directory(load_files):
    budget = load_files(
        {
            PYTHON_FILE: "c.Osorch.agent_budget.update({'turns': 5})",
            f"system/{JSON_FILE}": '{"Osorch": {"agent_budget": {"children": 7}}}',
        }
    ).agent_budget
    assert budget.get_limits() == {"turns": 5, "children": 7}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_windows_editors_takes_effect(load_files, encoding):
    assert load_files({JSON_FILE: VALID_JSON}, encoding).max_depth == 1
