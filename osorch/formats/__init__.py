"""File formats and static analysis that the host and its clients share."""
