"""What the host and its clients agree on. Imports nothing else of ours."""
