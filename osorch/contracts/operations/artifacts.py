"""Operations on artifacts.

Content has routes of its own: `POST /api/upload` takes a file, or a directory as a tar, with
an `Upload` as JSON in its `meta` query argument, and `GET /api/content/ID` downloads one.
"""

from typing import Literal

from pydantic import Field

from osorch.contracts.base import Model


class ArtifactNaming(Model):
    name: str | None = None
    """The default is the file's own name."""
    format: Literal["frame", "series", "array", "json"] | None = None
    """Marks the file as a value, which a child also gets as a variable."""
    description: str | None = Field(None, max_length=10_000)


class AddArtifact(ArtifactNaming):
    """Store a file or directory, and return the id with which to pass it to children."""

    path: str
    copy_content: bool = Field(True, alias="copy")
    """False stores only a hashed, read-only reference to `path`."""


class Upload(ArtifactNaming):
    kind: Literal["file", "folder"] = "file"


class GetArtifact(Model):
    """Describe one artifact, after checking that its content is unchanged."""

    artifact_id: str


class ListArtifacts(Model):
    """List the session's inputs, the artifacts that it added, and those of its children."""

    start: int = Field(0, ge=0)
    limit: int = Field(200, ge=1, le=10_000)
