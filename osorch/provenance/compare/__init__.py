"""One comparator per file format. `comparison.compare_paths` selects among them."""
