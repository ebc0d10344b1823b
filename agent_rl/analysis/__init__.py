"""Evaluation statistics, loop detection, log readers and the report. Nothing here imports JAX."""
