"""Operations of the MCP surface: keys for outside coordinators, and reading for agents."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from osorch.contracts.base import Model

McpTransport = Literal["http", "jupyter", "stdio"]


class OpenMcp(Model):
    """Issue a key with which an agent that runs elsewhere acts as this coordinator session."""

    over: McpTransport = "http"
    """http opens the host's loopback port. Only a key for stdio expires when the host exits."""


class RevokeMcp(Model):
    """End every key of this coordinator session."""


class ReadArtifact(Model):
    """Look at an artifact: a page of text, a table's first rows, an image or a file listing."""

    artifact_id: str
    start: int = Field(0, ge=0, lt=2**62)
    """The offset to continue from, which the previous page states."""


@dataclass(kw_only=True)
class McpAccess:
    session_id: str
    key: str
    """Sent as `Authorization: Bearer KEY`."""
    url: str | None


@dataclass(kw_only=True)
class Excerpt:
    text: str
    image: str | None = None
    """In base64."""
