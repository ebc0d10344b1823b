"""Whether a run fits a TPU slice, from compiling its programs without one."""
