"""Batches, scores and updates. Nothing here knows a config."""
