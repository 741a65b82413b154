"""The session tree in a notebook: under each delegating cell, and from `session.tree()`."""
