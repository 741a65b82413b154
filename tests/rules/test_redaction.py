import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osorch.rules.redaction import MASK, Redactor, is_secret_variable, mask_assigned_secrets

KEY = "sk-test-" + "a1B2" * 8


@given(st.text(), st.text(), st.text('abcXYZ"\\é_-', min_size=8).map("z{}9".format))
def test_registered_secret_is_masked_and_json_stays_valid(before, after, secret):
    redact = Redactor()
    redact.register_secrets({"SOME_API_KEY": secret})

    masked = json.loads(redact(json.dumps(f"{before} {secret} {after}", ensure_ascii=False)))

    assert MASK in masked and secret not in masked


@pytest.mark.parametrize("text", [f"key = '{KEY}'", f"first line\n{KEY}", "ghp_" + "a1" * 18])
def test_well_known_key_format_is_masked_without_registration(text):
    assert MASK in json.loads(Redactor()(json.dumps(text)))


@pytest.mark.parametrize(
    "text", ["risk-adjusted-mortality-rate-2020", "sk-learn-pipeline-version-2", "key = 'subject'"]
)
def test_ordinary_code_is_unchanged(text):
    redact = Redactor()
    redact.register_secrets(
        {"KEY_FILE": "/data/subject", "MAX_TOKENS": "20200000", "HOME": "adjusted"}
    )

    assert redact(text) == text


def test_preview_is_one_truncated_line_without_passwords():
    preview = Redactor().format_preview(
        "Load postgres://lab:hunter22@db\nwith password=swordfish. " + "x" * 999
    )

    assert len(preview) == 160
    assert not any(part in preview for part in ("hunter22", "swordfish", "\n"))


def test_redactor_masks_only_the_password_in_a_url():
    redact = Redactor()
    variables = {"LAB_BASE_URL": "https://ada:marmot-1971@gateway.example.org"}
    redact.register_secrets(variables, credentials=variables)

    assert redact(variables["LAB_BASE_URL"]) == f"https://ada:{MASK}@gateway.example.org"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("LAB_TOKEN", "", True),
        ("DB_PASS", "", True),
        ("CONDA_CHANNELS", "https://ada:marmot@conda.example.org", True),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("PATH", "/usr/bin", False),
    ],
)
def test_is_secret_variable_checks_name_and_value(name, value, expected):
    assert is_secret_variable(name, value) is expected


def test_mask_assigned_secrets_masks_only_string_literals():
    source = 'api_key = "swordfish"\nrows.sort(key=lambda row: row.age)'

    assert mask_assigned_secrets(source) == source.replace("swordfish", MASK)


def test_redactor_does_not_rewrite_the_value_of_an_ambiguous_variable():
    redactor = Redactor()
    redactor.register_secrets({"FIRST_PASS": "smoothing", "LAB_AUTH": "kerberos"})

    assert redactor("smoothing with kerberos") == "smoothing with kerberos"
