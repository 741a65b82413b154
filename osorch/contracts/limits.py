"""Fixed limits. Past one, a request is refused at once, or a child fails with the cause."""

from osorch.guest.errors import JSON_DEPTH as JSON_DEPTH

MIB = 1024**2

REQUEST_BYTES = 64 * MIB
"""One request to the host. Pass larger data as artifacts."""
CHILD_CALLS_PER_SECOND = 500
"""Calls per second from one child's kernel to the host. Further calls queue."""
CHILD_CONNECTIONS = 256
"""Open connections from one child's kernel to the host."""
NOTEBOOK_BYTES = 256 * MIB
"""A notebook that a child runs."""
SCHEMA_BYTES = MIB
"""An `output_schema`."""
VALIDATION_SECONDS = 10
"""Checking one result against its schema."""
VALIDATION_BYTES = 2048 * MIB
"""The memory for that check."""
STRUCTURED_OUTPUT_BYTES = 16 * MIB
"""A structured output. Return more as a frame or a file."""
RESPONSE_CHARACTERS = 100_000
"""A child's `response`. The middle of a longer one is left out."""
MESSAGE_CHARACTERS = 100_000
"""A message, an answer or a reason."""
NAME_CHARACTERS = 200
"""A name or an idempotency key."""
GLOBS = 1000
"""Globs in one request's `outputs`."""
GLOB_CHARACTERS = 1000
"""One glob."""
ARTIFACTS_PER_CHILD = 10_000
"""Artifacts of one child. A directory that `outputs` names counts as one."""
FOLDER_DEPTH = 100
"""Nesting of directories."""
FILES_PER_FOLDER = 1_000_000
"""Files in one directory artifact."""
TRANSCRIPT_PAGE_BYTES = 4 * MIB
"""One page of a transcript. The rest is on later pages."""
RESTARTS = 3
"""Restarts of one child after its host or Dask worker is lost."""
AGENTS_ON_DASK = 64
"""Working agents with their kernels on Dask. The rest queue."""
MCP_WAIT_SECONDS = 45
"""One wait over MCP, whose clients time out after about a minute. The work continues."""
