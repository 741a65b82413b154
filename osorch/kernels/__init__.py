"""Confined Jupyter kernels: forked from warm templates, with every cell recorded."""
