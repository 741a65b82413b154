"""Delegation and supervision: decide, persist, then act and broadcast."""
