"""Making CPU cores available as devices."""

import os

import jax

from ..support._arguments import as_count
from ..support._types import Count


def use_cpu_cores(n: Count | None = None) -> None:
    """Gives JAX one CPU device for each core, over which `train` then spreads a population.

    Call it before anything else uses JAX. It has no effect on which GPUs are used.

    Args:
        n: The number of devices. By default, the cores that this process may run on.
    """
    try:
        cores = len(os.sched_getaffinity(0))
    except AttributeError:  # macOS and Windows.
        cores = os.cpu_count() or 1
    n = cores if n is None else as_count(n, "n")
    try:
        jax.config.update("jax_num_cpu_devices", n)
    except RuntimeError as error:
        if len(jax.local_devices(backend="cpu")) != n:
            raise RuntimeError(
                f"JAX has already started, so it is too late to ask for {n} CPU devices. Call "
                "`rl.use_cpu_cores()` first: before making a key, an array or an environment, and "
                "before importing gymnax."
            ) from error
