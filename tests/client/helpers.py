"""Helpers that several test modules share."""

SLEEP_CODE = "import time; time.sleep(600)"


def run_cell(shell, source):
    """Return the cell's value, or raise its error."""
    execution = shell.run_cell(source)
    execution.raise_error()
    return execution.result
