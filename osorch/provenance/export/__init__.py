"""Records a run as a manifest, and writes it as an export."""
