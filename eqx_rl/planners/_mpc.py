"""Model-predictive control."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax.random as jr
from jaxtyping import ArrayLike

from ..core._calls import check_single
from ..core._env import AbstractEnv, check_is_env
from ..core._policy import AbstractPolicy, Decision, Memory
from ..support._arguments import as_coefficient, as_count
from ..support._tree import as_arrays, conform, copy, describe
from ..support._types import Coefficient, Count, Key, Number, Obs
from ._base import AbstractPlanner
from ._score import model_score


@final
class MPC(AbstractPolicy):
    """Model-predictive control: replans at each step, warm-started from the plan in its memory.

    What it observes must be a state of `model`. To plan on a true environment, run it in
    `ObserveState(env)`.

    Args:
        planner: A `CEM`, `iCEM` or `MPPI`.
        model: Any `AbstractEnv`. Its arrays are leaves, so new weights cause no compilation.

    The other arguments are those of `model_score`.

    Example:
        ```python
        policy = rl.MPC(rl.CEM(env.action_space, horizon=5), env)
        action, plan, _ = policy.step(env.reset(key=key)[0], policy.start(key=key), key=key)
        ```
    """

    planner: AbstractPlanner
    model: AbstractEnv
    gamma: Coefficient
    terminal_value: Callable[[Obs], ArrayLike] | None
    num_particles: int = eqx.field(static=True)

    def __init__(
        self,
        planner: AbstractPlanner,
        model: AbstractEnv,
        *,
        gamma: Number = 1.0,
        terminal_value: Callable[[Obs], ArrayLike] | None = None,
        num_particles: Count = 1,
    ):
        check_is_planner(planner)
        check_is_env(model)
        self.planner, self.model, self.terminal_value = copy((planner, model, terminal_value))
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.num_particles = as_count(num_particles, "num_particles")

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.gamma.shape

    def start(self, *, key: Key) -> Memory:
        return self.planner.init()

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        check_single(self, "step")
        score = model_score(
            self.model,
            self._as_state(obs),
            gamma=self.gamma,
            terminal_value=self.terminal_value,
            num_particles=self.num_particles,
        )
        plan, _ = self.planner.optimize(score, memory, key=key)
        return plan.action, plan.shift(), None

    def _as_state(self, obs: Obs) -> Obs:
        like = eqx.filter_eval_shape(lambda: as_arrays(self.model.reset(key=jr.key(0))[0]))
        try:
            return conform(obs, like, "obs")
        except (TypeError, ValueError) as error:
            raise ValueError(
                "MPC must observe a state of its model: run it in `rl.ObserveState(env)`, where "
                f"`env` is the model or is built like it. {error}"
            ) from error


def check_is_planner(planner: object) -> None:
    """Refuses anything but an `AbstractPlanner`."""
    if not isinstance(planner, AbstractPlanner):
        raise TypeError(f"`planner` must be a planner such as `rl.CEM`, got {describe(planner)}.")
