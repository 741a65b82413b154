"""The example notebook, which `osorch demo` runs."""
