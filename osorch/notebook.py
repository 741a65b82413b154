"""The only module that exported notebooks import. Archived studies depend on these names."""

import sys

lazy from osorch.client.exported.child import ChildNotebookRunner as Child
lazy from osorch.client.exported.child import run_command
lazy from osorch.client.exported.plan import PlanNotebookRunner as Plan
lazy from osorch.guest.values import load

__all__ = ["Child", "Plan", "load"]

if __name__ == "__main__":
    run_command(*sys.argv[1:])
