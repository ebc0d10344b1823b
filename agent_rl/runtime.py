"""Settings of the whole process, made once before the first device call."""

import functools
import os
import pathlib

import jax

from agent_rl import hosts


@functools.cache
def start() -> None:
    """Joins the other hosts, and keeps compiled programs on disk unless the user has a place for them."""
    hosts.connect()
    if jax.config.jax_compilation_cache_dir is None:
        home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "agent_rl" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
