"""Every operation, declared once. REST, MCP, the SDK and the CLI are views of this table."""

from osorch.contracts.operations.table import OPERATIONS, Trait, select_operations

__all__ = ["OPERATIONS", "Trait", "select_operations"]
