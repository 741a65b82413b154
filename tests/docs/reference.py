"""Writes the manual's generated tables: `python -m tests.docs.reference`."""

import ast
import inspect
import json
import re
from itertools import pairwise

from osorch.contracts import limits
from osorch.contracts.operations import OPERATIONS, Trait
from osorch.contracts.settings import Settings
from osorch.guest import errors as guest_errors
from tests.docs.pages import PAGES

GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end generated -->)", re.DOTALL)
DEPENDS_ON_THE_MACHINE = {"max_running"}


def format_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def build_settings_table():
    properties, rows = Settings.model_json_schema()["properties"], []
    for name, value in sorted(Settings()):
        default = f"`{json.dumps(value, default=lambda budget: budget.get_limits())}`"
        choices = ", ".join(f"`{choice}`" for choice in properties[name].get("enum", ()))
        meaning = " ".join(properties[name]["description"].split())
        meaning += f" One of {choices}." if choices else ""
        rows.append([f"`{name}`", "varies" if name in DEPENDS_ON_THE_MACHINE else default, meaning])
    return format_table(["Setting", "Default", "Meaning"], rows)


def format_amount(name, value):
    if name.endswith("BYTES"):
        return f"{value / limits.MIB:,g} MiB"
    unit = re.search("CHARACTERS$|SECONDS$|$", name)[0].lower()
    return f"{value:,} {unit}".strip()


def build_limits_table():
    statements = [*ast.parse(inspect.getsource(module)).body for module in (limits, guest_errors)]
    meanings = {
        statement.targets[0].id: following.value.value
        for statement, following in pairwise(statements)
        if isinstance(statement, ast.Assign) and isinstance(following, ast.Expr)
    }
    names = [name for name in vars(limits) if name.isupper() and name != "MIB"]
    assert set(names) <= set(meanings), f"Describe {set(names) - set(meanings)} in limits.py."
    rows = ([meanings[name], format_amount(name, getattr(limits, name))] for name in names)
    return format_table(["What", "Limit"], rows)


def build_operations_table():
    rows = (
        [
            f"`{name}`",
            inspect.getdoc(operation.request).splitlines()[0],
            "read" if Trait.READ_ONLY in operation.traits else "execute",
        ]
        for name, operation in OPERATIONS.items()
        if "user" in operation.callers
    )
    return format_table(["Operation", "Does", "Needs"], rows)


TABLES = {
    "operations": build_operations_table,
    "settings": build_settings_table,
    "limits": build_limits_table,
}


def regenerate_tables(text):
    return GENERATED.sub(lambda match: f"{match[1]}\n{TABLES[match[2]]()}\n{match[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if (current := regenerate_tables(text)) != text:
            page.write_text(current, encoding="utf-8")
