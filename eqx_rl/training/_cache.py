"""Keeping compiled programs on the disk."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def use_disk_cache(folder: str | os.PathLike[str] | None = None) -> Path:
    """Keeps what JAX compiles from now on, so that a later process with the same sizes only traces.

    It sets JAX's persistent cache for the whole process, and has it keep small programs too. The
    folder holds machine code, so let nobody else write to it. It is safe to delete.

    Args:
        folder: By default the one that JAX already has, as from `JAX_COMPILATION_CACHE_DIR`, and
            otherwise `~/.cache/eqx_rl`.

    Returns:
        The folder.
    """
    if folder is None:
        folder = jax.config.jax_compilation_cache_dir or "~/.cache/eqx_rl"  # pyright: ignore
    name = os.path.expanduser(folder)
    if not name or os.path.isfile(name):
        raise ValueError(f"`folder` must name a folder for the cache, got {folder!r}.")
    if name != jax.config.jax_compilation_cache_dir:  # pyright: ignore
        jax.config.update("jax_compilation_cache_dir", name)
        compilation_cache.reset_cache()  # JAX looks for its folder only at the first compilation.
    # JAX's own threshold of a second would leave out `evaluate`, and all that builds a run.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return Path(name)
