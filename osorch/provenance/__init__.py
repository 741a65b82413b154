"""Lineage, export, verification and rerun."""
