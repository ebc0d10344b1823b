"""What a run keeps, on a disk or in an object store: its folder, lock, logs and checkpoints."""
