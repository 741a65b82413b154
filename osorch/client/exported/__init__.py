"""The implementation of `osorch.notebook`, which exported notebooks call."""
