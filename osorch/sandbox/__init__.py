"""Confinement policy and its self-test."""
