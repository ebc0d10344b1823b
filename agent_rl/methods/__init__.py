"""The built-in methods, written as a user writes one."""
