from osorch.rules.cell_warnings import MAX_WARNINGS, collect_warnings
from tests.rules.entries import build_cell_entry


def build_warning_entry(message):
    return build_cell_entry("", f"fit.py:3: \x1b[31mUserWarning: {message}\n  fit()\n", "stderr")


def test_repeated_warning_is_counted_once_without_its_source_line():
    assert collect_warnings([build_warning_entry("slow")] * 2) == ["UserWarning: slow (2 times)"]


def test_warnings_above_the_limit_are_counted():
    warnings = collect_warnings([build_warning_entry(index) for index in range(MAX_WARNINGS + 3)])

    assert warnings[MAX_WARNINGS:] == ["3 more warnings are in the cells' output."]


def test_exit_reports_the_skipped_code_cells():
    cells = [("code", "exit()"), ("markdown", "text"), ("code", " "), ("code", "fit()")]
    notebook = {"cells": [{"cell_type": kind, "source": source} for kind, source in cells]}

    [warning] = collect_warnings([build_cell_entry("exit()", exited=True, origin=0)], notebook)

    assert "1 later code cell" in warning
