"""The backend that a team's workers use under each of its platform adapters."""

PLATFORM_BACKENDS = {"codex_subagent": "codex", "claude_cowork": "claude"}
