"""Evaluation statistics, loop detection and the report. Nothing here imports JAX."""
