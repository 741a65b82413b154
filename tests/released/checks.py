"""Comparisons with what a release reported."""

import json

from tests.released.write_fixtures import summarize_rerun


def find_differences(expected, actual, location=""):
    """Yield a message for each value of `expected` that `actual` lacks or changes.

    Additional keys in `actual` are allowed, because a later release may add fields.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key not in actual:
                yield f"{location}/{key} is missing"
            # An artifact's path belongs to the store's layout; its content is compared by hash.
            elif not (key == "path" and "sha256" in expected):
                yield from find_differences(value, actual[key], f"{location}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, items in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(*items, f"{location}/{index}")
    elif type(actual) is not type(expected) or actual != expected:
        yield f"{location}: expected {expected!r:.200}, got {actual!r:.200}"


def run_cli(project, *arguments, exit_status=0):
    process = project.run_cli(*arguments, "--json")
    assert process.returncode == exit_status, process.stdout[-2000:] + process.stderr[-2000:]
    return json.loads(process.stdout)


def assert_rerun_matches(rerun, expected_summary):
    summary = summarize_rerun(rerun)
    for child in summary["children"]:
        # A Parquet file names its writer's version, so its bytes change with pandas and pyarrow.
        for filename, verdict in child["artifacts"].items():
            if filename.endswith(".parquet") and verdict == "equivalent":
                child["artifacts"][filename] = "identical"
                if child["verdict"] == "equivalent":
                    child["verdict"] = "identical"
    assert summary["children"] == expected_summary["children"]
    assert summary["skipped"].keys() == expected_summary["skipped"].keys()
