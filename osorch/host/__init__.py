"""The orchestrator process: one a project, and the only writer of its store."""
