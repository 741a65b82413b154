from tests.kernels.harness import default_harness, get_harness, harness  # noqa: F401
