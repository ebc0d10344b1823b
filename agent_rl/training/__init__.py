"""The training loop and what it is made of: set-up, lessons, packing and the update."""
