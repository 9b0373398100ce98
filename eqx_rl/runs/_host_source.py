"""Experience from environments on the host."""

from typing import NoReturn, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._types import default_float
from ._host_engine import HostEngine
from ._run import AbstractSource


@final
class HostSource(AbstractSource):
    """The episodes under way are kept with the environment, since they are no arrays.

    Attributes:
        token: Its identity tells the engine whether those episodes are this run's.
    """

    token: Float[Array, "*members envs"] = eqx.field(metadata={"saved_as": "returns"})

    def __init__(self, num_envs: int):
        self.token = jnp.zeros(num_envs, default_float())

    def collect(self, *_: object) -> NoReturn:
        raise TypeError(
            "A Gymnasium environment is stepped on the host, so its run has no pure `step`. Call "
            "`rl.train(run, run.steps_per_iteration)` instead."
        )

    def count_episodes(self, *_: object) -> NoReturn:
        self.collect()

    def engine(self) -> type[HostEngine]:
        return HostEngine
