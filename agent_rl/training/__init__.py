"""The training loop and what it is made of: packing, the update, checkpoints and records."""
