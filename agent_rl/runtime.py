"""Settings of the whole process, made once before the first device call."""

import ctypes
import functools
import os
import pathlib
import platform

import jax

from agent_rl import hosts

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


@functools.cache
def start() -> None:
    """Joins the other hosts, and keeps compiled programs on disk unless the user has a place for them."""
    hosts.connect()
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "agent_rl" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()


def _keep_freed_memory() -> None:
    """Otherwise each large array is faulted in anew, which takes a fifth of an update on a CPU."""
    for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        ctypes.CDLL(None).mallopt(setting, value)
