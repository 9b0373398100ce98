"""A policy that searches the true rules."""

from typing import final

from ..core._calls import check_single
from ..core._env import Position
from ..core._policy import AbstractPolicy, Decision, Memory, Needs
from ..support._arguments import as_coefficient
from ..support._tree import copy
from ..support._types import Coefficient, Key, Network, Number, Obs
from ._tree_search import Predict, TreeSearch, check_is_search


@final
class SearchPolicy(AbstractPolicy):
    """Acts by a tree search on the very environment that it is in, from its true state.

    `rollout`, `evaluate`, `match` and `Against` hand it both. Its extras are the search's
    `"policy"` and `"value"`. In a loop of your own, call `search.optimize`.

    Args:
        search: A `TreeSearch`.
        predict: As for `TreeSearch.optimize`, and so is `gamma`.

    Example:
        ```python
        policy = rl.SearchPolicy(rl.TreeSearch(env.action_space, num_simulations=4))
        steps, _ = rl.rollout(policy, env, steps=3, key=key)
        ```
    """

    search: TreeSearch
    predict: Network
    gamma: Coefficient

    def __init__(self, search: TreeSearch, predict: Predict | None = None, *, gamma: Number = 1.0):
        check_is_search(search)
        self.search, self.predict = copy((search, predict))
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.gamma.shape

    @property
    def needs(self) -> Needs:
        return Needs(position=True)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        check_single(self, "step")
        if not isinstance(obs, Position):
            raise TypeError(
                "A search needs the rules and the state, which `rl.rollout` gives it in an "
                "`rl.AbstractEnv`. By hand, call `search.optimize(env, state, obs, key=key)`."
            )
        how = {"predict": self.predict, "gamma": self.gamma, "takes_turns": obs.takes_turns}
        found = self.search.optimize(obs.env, obs.state, obs.obs, **how, explore=explore, key=key)
        return found.action, None, {"policy": found.policy, "value": found.value}
