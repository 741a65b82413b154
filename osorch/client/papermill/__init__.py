"""The papermill engine, which executes a notebook as a confined child."""
