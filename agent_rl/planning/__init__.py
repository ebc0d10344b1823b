"""Whether a run fits TPUs or GPUs, from compiling its programs without them."""
