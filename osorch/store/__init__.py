"""The SQLite records and the content-addressed artifacts of one project."""
