"""Executing an export again, with no model."""
