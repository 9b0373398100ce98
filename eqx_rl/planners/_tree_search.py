"""Monte Carlo tree search, on mctx."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import final

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float

from ..backend._random import fused, split, unfused
from ..core._calls import extra_key
from ..core._data import Step, unmask
from ..core._env import AbstractEnv, State
from ..core._masks import mask_logits
from ..core._spaces import Discrete, Space
from ..networks._bounds import Bounds
from ..support._arguments import as_coefficient, as_count, as_optional_count
from ..support._extras import import_extra, lenient
from ..support._tracing import is_traced
from ..support._tree import as_arrays, conform, describe, select
from ..support._types import Action, Coefficient, Count, Key, Legal, Node, Number, Obs, Tree
from ._branches import AbstractBranches, AllActions, SampledBins

Predict = Callable[[Obs], tuple[ArrayLike | Sequence[Tree], ArrayLike]]
StepFunction = Callable[..., tuple[State, Step]]
_DIRICHLET_ALPHA = 0.3
_NO_GRADIENTS = (
    "A tree search loops for as long as it needs, so it has no reverse-mode gradients. Use "
    "`jax.jacfwd` or `jax.jvp` in place of `jax.grad`."
)


@final
class SearchResult(eqx.Module):
    """The result of one search.

    Attributes:
        action: The action to take.
        policy: The improved policy, as probabilities of the shape of the prior's logits.
        value: The mean, under that policy, of the values of the actions that were tried.
    """

    action: Array
    policy: Float[Array, "..."]
    value: Float[Array, "*batch"]


@final
class TreeSearch(eqx.Module):
    """Gumbel search (Danihelka et al., 2022), or PUCT (Schrittwieser et al., 2020).

    Args:
        action_space: A `Discrete` space, or a bounded `Box` of floats. For the latter, each node
            draws its own `num_samples` actions, so the cost grows linearly with their dimension.
        num_simulations: The number of steps of the model in one search.
        puct: Whether to use PUCT, which needs more simulations to improve on its prior.
        num_samples: The branches of a node, for continuous actions.
        max_depth: If given, the most steps that the search looks ahead.
        num_candidates: For Gumbel search, the most actions that are tried at the root. By default
            all, as far as there is a simulation for each. Fewer are searched more deeply.
        value_scale: For Gumbel search, how much values count against the prior.
        rescale_values: For Gumbel search, whether a node's values are stretched over [0, 1], so
            that their units do not matter. It also stretches noise, so turn it off if they are
            known to be about 1 in size.
        exploration: For PUCT, how much the prior counts against values.
        noise: For PUCT when it explores, the share of Dirichlet noise in the root's prior.
        temperature: For PUCT when it explores: actions are drawn in proportion to
            `visits ** (1 / temperature)`.

    Example:
        ```python
        search = rl.TreeSearch(env.action_space, num_simulations=4)
        action = search.optimize(env, *env.reset(key=key), key=key).action
        ```
    """

    _branches: AbstractBranches
    value_scale: Coefficient
    exploration: Coefficient
    noise: Coefficient
    temperature: Coefficient
    num_simulations: int = eqx.field(static=True)
    puct: bool = eqx.field(static=True)
    max_depth: int | None = eqx.field(static=True)
    num_candidates: int | None = eqx.field(static=True)
    _raw_values: bool = eqx.field(static=True)

    def __init__(
        self,
        action_space: Space,
        *,
        num_simulations: Count = 16,
        puct: bool = False,
        num_samples: Count = 8,
        max_depth: Count | None = None,
        num_candidates: Count | None = None,
        value_scale: Number = 0.1,
        rescale_values: bool = True,
        exploration: Number = 1.25,
        noise: Number = 0.25,
        temperature: Number = 1.0,
    ):
        _mctx()
        if isinstance(action_space, Discrete):
            self._branches = AllActions(action_space.n)
        else:
            count = as_count(num_samples, "num_samples", minimum=2)
            self._branches = SampledBins(Bounds(action_space, "TreeSearch"), count)
        self.num_simulations = as_count(num_simulations, "num_simulations")
        self.puct = puct
        self.max_depth = as_optional_count(max_depth, "max_depth")
        if puct and num_candidates is not None:
            raise ValueError("PUCT may try every action: leave `num_candidates` or `puct` out.")
        if puct and not rescale_values:
            raise ValueError("PUCT always rescales values: leave `rescale_values` or `puct` out.")
        self._raw_values = not rescale_values
        self.num_candidates = as_optional_count(num_candidates, "num_candidates")
        self.value_scale = as_coefficient(value_scale, "value_scale")
        self.exploration = as_coefficient(exploration, "exploration")
        self.noise = as_coefficient(noise, "noise", high=1.0)
        self.temperature = as_coefficient(temperature, "temperature")

    def optimize(
        self,
        model: AbstractEnv | StepFunction,
        state: State,
        obs: Obs,
        *,
        predict: Predict | None = None,
        gamma: Number = 1.0,
        explore: bool = False,
        takes_turns: bool | None = None,
        key: Key,
    ) -> SearchResult:
        """Searches from one state. It stops at terminations, and ignores time limits.

        Args:
            model: An `AbstractEnv`, true or learned, or a function like its `step`. Each branch is
                stepped once, so a stochastic model is judged by one outcome.
            state: A state of `model`.
            obs: Its observation. Wherever one is `Masked`, only legal actions are tried.
            predict: From an observation, without its mask, to `(logits, value)`. The logits are
                `[actions]`, or `[dimensions, bins]` for bins spread evenly between the bounds. By
                default they are uniform, over 5 bins, and the value is 0.
            gamma: The discount, from 0 to 1.
            explore: Whether the choice of action is noisy.
            takes_turns: Whether two players move in turn, so that what one gains the other loses.
                Values are then those of the player to move. By default `model` says.
            key: For that noise, the model, and the draws of continuous actions.

        Returns:
            An object with the `action`, the improved `policy`, and the `value`.
        """
        step = model.step if isinstance(model, AbstractEnv) else model
        if not callable(step):
            raise TypeError(f"`model` must be an `rl.AbstractEnv`, got {describe(model)}.")
        if takes_turns is None:
            takes_turns = isinstance(model, AbstractEnv) and model.takes_turns
        gamma = as_coefficient(gamma, "gamma", high=1.0)
        tree = _Tree(self._branches, step, predict, -gamma if takes_turns else gamma)
        root_key, search_key = split(key)
        logits, value = tree.predict_at(obs)
        legal = unmask(obs)[1]
        prior, table = self._branches.expand(logits, legal, root_key, explore)
        if self.puct and explore:
            prior = _with_noise(prior, legal, self.noise, extra_key(root_key, "root noise"))
        node = as_arrays((state, table, False))
        root = _mctx().RootFnOutput(prior_logits=prior, value=value, embedding=node)
        illegal = None if legal is None else jnp.logical_not(legal)
        # mctx wants a batch axis.
        root, illegal = jax.tree.map(lambda x: x[None], (root, illegal))
        search = self._mctx_policy(explore, len(prior))
        with lenient():
            output = search(None, fused(search_key), root, tree.expand, invalid_actions=illegal)
            summary = output.search_tree.summary()
        weights = output.action_weights[0].astype(value.dtype)
        tried = jnp.where(summary.visit_counts[0] > 0, weights + 1e-12, 0)
        result = SearchResult(
            action=self._branches.action(table, output.action[0]),
            policy=self._branches.policy(table, weights, logits),
            value=jnp.sum(tried * summary.qvalues[0]) / tried.sum(),
        )
        return eqxi.nondifferentiable_backward(result, msg=_NO_GRADIENTS)

    def greedy_action(self, logits: Array, legal: Legal) -> Action:
        """The likeliest legal action of a prior with these `logits`, without a search."""
        return self._branches.greedy_action(logits, legal)

    def check_actions(self, action_space: Space) -> None:
        """Raises if it searches other actions. Traced bounds are not compared."""
        if isinstance(action_space, Discrete):
            fits = self._branches.uniform().shape == (action_space.n,)
            actions = f"{action_space.n} actions"
        else:
            branches = self._branches
            fits = isinstance(branches, SampledBins) and (
                is_traced((branches, action_space))
                or bool(eqx.tree_equal(branches.bounds, Bounds(action_space, "TreeSearch")))
            )
            actions = f"actions, {action_space}"
        if not fits:
            raise ValueError(
                f"`search` is not over the environment's {actions}: build it from "
                "`env.action_space`."
            )

    def _mctx_policy(self, explore: bool, branches: int) -> Callable[..., Tree]:
        mctx = _mctx()
        simulations = self.num_simulations
        depth = min(self.max_depth or simulations, simulations)
        sizes = {"num_simulations": simulations, "max_depth": depth}
        if self.puct:
            return functools.partial(
                mctx.muzero_policy,
                **sizes,
                pb_c_init=self.exploration,
                dirichlet_fraction=0.0,  # Its noise would go to illegal actions too.
                temperature=self.temperature if explore else 0.0,
            )
        values = mctx.qtransform_completed_by_mix_value
        return functools.partial(
            mctx.gumbel_muzero_policy,
            **sizes,
            max_num_considered_actions=min(self.num_candidates or max(simulations, 16), branches),
            qtransform=functools.partial(
                values, value_scale=self.value_scale, rescale_values=not self._raw_values
            ),
            gumbel_scale=float(explore),
        )


@final
class _Tree(eqx.Module):
    """Expands the nodes of one search. A node holds a state, its actions, and a `done` flag."""

    branches: AbstractBranches
    step: StepFunction
    predict: Predict | None
    discount: Coefficient  # Negative between two players.

    def predict_at(self, obs: Obs) -> tuple[Array, Array]:
        zero = jnp.zeros(())
        if self.predict is None:
            return self.branches.uniform(), zero
        logits, value = self.predict(unmask(obs)[0])
        return jnp.asarray(logits, zero.dtype), conform(value, zero, "predict(obs)[1]")

    def expand(self, params: None, key: Key, branch: Array, node: Node) -> Tree:
        branch, node = jax.tree.map(lambda x: x[0], (branch, node))
        return jax.tree.map(lambda x: x[None], self._child(unfused(key), branch, *node))

    def _child(self, key: Key, branch: Array, state: State, table: Action, was_done: Array) -> Tree:
        step_key, expand_key = split(key)
        next_state, step = self.step(state, self.branches.action(table, branch), key=step_key)
        logits, value = self.predict_at(step.obs)
        prior, table = self.branches.expand(logits, unmask(step.obs)[1], expand_key, True)
        # mctx expands nodes after a termination too, where the model's output may even be NaN.
        done = was_done | step.terminated
        output = _mctx().RecurrentFnOutput(
            reward=jnp.where(was_done, 0, conform(step.reward, value, "reward")),
            discount=jnp.where(done, 0, self.discount),
            prior_logits=jnp.where(done, 0, prior),
            value=jnp.where(done, 0, value),
        )
        return output, (select(done, state, conform(next_state, state, "state")), table, done)


def _with_noise(logits: Array, legal: Legal, share: Coefficient, key: Key) -> Array:
    """The logits of a prior of which `share` is Dirichlet noise over the legal actions."""
    noise = jr.loggamma(key, _DIRICHLET_ALPHA, logits.shape, logits.dtype)
    prior, noise = (jax.nn.softmax(mask_logits(x, legal)) for x in (logits, noise))
    mixed = (1 - share) * prior + share * noise
    return jnp.log(jnp.maximum(mixed, jnp.finfo(mixed.dtype).tiny))


def check_is_search(search: object) -> None:
    """Refuses anything but a `TreeSearch`."""
    if not isinstance(search, TreeSearch):
        raise TypeError(f"`search` must be an `rl.TreeSearch`, got {describe(search)}.")


def _mctx() -> ModuleType:
    return import_extra("mctx", "mctx", "Tree search")
