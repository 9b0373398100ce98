"""Giving a user's module that returns a distrax distribution the methods of our actors."""

import contextlib
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array

from ..backend._random import split
from ..core._calls import call, extra_key
from ..core._data import unmask
from ..core._masks import check_mask, choices, mask_logits, masks_of
from ..core._spaces import Space, flatten_space, is_continuous, num_actions
from ..support._extras import lenient
from ..support._tracing import unused_inputs
from ..support._tree import describe
from ..support._types import Action, Key, Network, Node, Obs, Scalar
from ._actors import CategoricalActor
from ._composite_actor import CompositeActor
from ._network import AbstractNetwork

_DRAWS = 255  # From which to take a median.
_MARGIN = 1e-6


def check_actor(actor: object, methods: tuple[str, ...], example: str) -> None:
    """Refuses an actor that has neither all the `methods` nor a chance of giving distributions."""
    lacking = [name for name in methods if not callable(getattr(actor, name, None))]
    gives_arrays = isinstance(actor, AbstractNetwork | eqx.nn.Linear | eqx.nn.MLP)
    may_give_one = callable(actor) and not gives_arrays and len(lacking) == len(methods)
    if lacking and not may_give_one:
        raise TypeError(
            f"`actor` must have a method `{lacking[0]}`, as `{example}` does, or return a distrax "
            f"distribution. Got a {type(actor).__name__}."
        )


def with_method(actor: Network, method: str) -> Network:
    """`actor` itself if it has this method, and else a view of its distributions that does."""
    if callable(getattr(actor, method, None)):
        return actor
    return _DistributionActor(actor, method)


def check_choices(actor: Network, obs: Obs, action_space: Space) -> None:
    """Refuses an actor, or a mask in `obs`, with other numbers of discrete actions than the space.

    It calls the actor, so trace it with `jax.eval_shape`.
    """
    actor = with_method(actor, "propose")
    if not isinstance(actor, CategoricalActor | CompositeActor | _DistributionActor):
        return
    if isinstance(actor, CategoricalActor):
        num_actions(action_space, "A CategoricalActor")
    check_mask(obs, action_space)
    parts, _ = flatten_space(action_space)
    for given, part in zip(actor._choices(obs), parts):
        if given is None or is_continuous(part):
            continue
        _, expected = choices(part)
        if given != expected:
            raise ValueError(
                f"`actor` chooses among {given} actions, but the environment has {expected}: build "
                "it from `env.action_space`."
            )


class _Part(NamedTuple):
    """The distribution of one part of the action, as a `base` and the bijectors after it."""

    base: Any
    bijectors: list[Any]

    @staticmethod
    def of(distribution: Any) -> "_Part":
        """All entries' log-probabilities get summed, so what only declares events is dropped."""
        import distrax

        def layers(bijector: Any) -> list[Any]:
            if type(bijector) is distrax.Chain:
                return [x for inner in reversed(bijector.bijectors) for x in layers(inner)]
            if type(bijector) is distrax.Block:
                return layers(bijector.bijector)
            return [bijector]

        if type(distribution) is distrax.Independent:
            return _Part.of(distribution.distribution)
        if type(distribution) is not distrax.Transformed:
            return _Part(distribution, [])
        base, bijectors = _Part.of(distribution.distribution)
        return _Part(base, bijectors + layers(distribution.bijector))

    @property
    def is_categorical(self) -> bool:
        import distrax

        is_index = isinstance(self.base, distrax.Categorical) and self.base.event_shape == ()
        return is_index and not self.bijectors

    def masked(self, legal: Array | None) -> "_Part":
        import distrax

        if legal is None or not self.is_categorical:
            return self
        logits = mask_logits(jnp.asarray(self.base.logits), legal)
        return self._replace(base=distrax.Categorical(logits, dtype=self.base.dtype))

    def first(self, count: int) -> "_Part":
        return self._replace(bijectors=self.bijectors[:count])

    def forward(self, x: Array, start: int = 0) -> tuple[Array, Scalar]:
        """`x` through the bijectors from `start` on, and the log-determinant of that."""
        log_det = jnp.zeros(())
        for bijector in self.bijectors[start:]:
            x, term = bijector.forward_and_log_det(x)
            log_det += term.sum()
        return x, log_det

    def sample(self, key: Key) -> tuple[Array, Scalar]:
        x, log_prob = self.base.sample_and_log_prob(seed=key)
        if self.is_categorical:
            x = jnp.maximum(x, 0)  # Logits of NaN give -1, on which a host environment would raise.
        x, log_det = self.forward(x)
        return x, log_prob.sum() - log_det

    def log_prob(self, x: Array) -> Scalar:
        log_det = jnp.zeros(())
        for bijector in reversed(self.bijectors):
            x, term = bijector.inverse_and_log_det(x)
            log_det += term.sum()
        return self.base.log_prob(x).sum() + log_det

    def of_action(self, x: Array) -> Scalar:
        """`log_prob` with finite inverses. An action at a bound is taken just inside it."""
        if self.bijectors:
            inwards = jax.lax.stop_gradient(self.forward(jnp.zeros_like(x))[0]) - x
            x = x + _MARGIN * jnp.sign(inwards) * jnp.maximum(jnp.abs(inwards), jnp.abs(x))
        return self.log_prob(x)

    def entropy(self, key: Key) -> Scalar:
        """Exact for the base if it can be, and estimated from one draw for the rest."""
        with contextlib.suppress(NotImplementedError):
            return self.base.entropy().sum() + self.forward(self.base.sample(seed=key))[1]
        return -self.sample(key)[1]

    def greedy(self) -> Array:
        """The base's mode, or else its mean or its median, through the bijectors."""
        x = None
        for statistic in (self.base.mean, self.base.mode):
            with contextlib.suppress(NotImplementedError):
                better = statistic()
                is_float = x is not None and eqx.is_inexact_array(better)
                x = jnp.where(jnp.isnan(better), x, better) if is_float else better  # pyright: ignore
        if x is None:
            x = jnp.sort(self.base.sample(seed=jr.key(0), sample_shape=_DRAWS), 0)[_DRAWS // 2]
        return self.forward(x)[0]

    def as_action(self, x: Array) -> Array:
        """Coin tosses as booleans, which fit a `Box` of any dtype."""
        import distrax

        is_toss = isinstance(self.base, distrax.Bernoulli) and not self.bijectors
        return x.astype(bool) if is_toss else x


@final
class _DistributionActor(eqx.Module):
    """`actor(obs)` is a distribution, or a dict or tuple of them. None is kept or returned."""

    actor: Network
    needed: str = eqx.field(static=True)

    def _parts(self, obs: Obs, key: Key | None = None) -> tuple[list[_Part], Any]:
        parts, structure = self._unmasked(obs, key)
        masks = masks_of(unmask(obs)[1], structure.unflatten([0] * len(parts)))
        return list(map(_Part.masked, parts, masks)), structure

    @lenient()
    def _choices(self, obs: Obs) -> list[int | None]:
        """The number of values of each categorical part."""
        parts = self._unmasked(obs, None)[0]
        return [part.base.num_categories if part.is_categorical else None for part in parts]

    def _unmasked(self, obs: Obs, key: Key | None) -> tuple[list[_Part], Any]:
        import distrax

        def is_one(node: object) -> bool:
            return isinstance(node, distrax.Distribution)

        def opened(node: Node) -> Node:
            if isinstance(node, distrax.Joint):
                return jax.tree.map(opened, node.distributions, is_leaf=is_one)
            return node

        output = jax.tree.map(opened, call(self.actor, obs, key=key), is_leaf=is_one)
        leaves, structure = jax.tree.flatten(output, is_leaf=is_one)
        if not leaves or not all(map(is_one, leaves)):
            raise TypeError(
                f"`actor` must have a method `{self.needed}` or return a distrax distribution, but "
                f"this {type(self.actor).__name__} returned {describe(output)}."
            )
        return list(map(_Part.of, leaves)), structure

    def _depths(self, parts: list[_Part], obs: Obs) -> list[int]:
        """For each part, how many bijectors there are up to the last one that has weights.

        The later ones cancel in a ratio of densities, and inverting them fails where tanh is flat.
        """
        leaves, structure = jax.tree.flatten(self)
        weights = {str(i): x for i, x in enumerate(leaves) if eqx.is_inexact_array(x)}

        def has_weights(which: int, depth: int) -> bool:
            like = jax.eval_shape(lambda: parts[which].first(depth - 1).sample(jr.key(0))[0])

            def apply(weights: dict[str, Array]) -> Array:
                view = structure.unflatten(weights.get(str(i), x) for i, x in enumerate(leaves))
                bijector = view._parts(obs)[0][which].bijectors[depth - 1]
                return bijector.forward(jnp.zeros(like.shape, like.dtype))

            return len(unused_inputs(apply, weights)) < len(weights)

        return [
            next((n for n in range(len(part.bijectors), 0, -1) if has_weights(i, n)), 0)
            for i, part in enumerate(parts)
        ]

    @lenient()
    def __call__(self, obs: Obs) -> Action:
        parts, structure = self._parts(obs)
        return structure.unflatten(part.as_action(part.greedy()) for part in parts)

    @lenient()
    def sample(self, obs: Obs, *, key: Key) -> tuple[Action, Scalar]:
        parts, structure = self._parts(obs, extra_key(key, "distribution"))
        actions, log_probs = zip(*map(_Part.sample, parts, split(key, len(parts))))
        return structure.unflatten(actions), jnp.stack(log_probs).sum()

    @lenient()
    def log_prob(self, obs: Obs, action: Action, *, key: Key | None = None) -> Scalar:
        parts, structure = self._parts(obs, key)
        return jnp.stack(list(map(_Part.of_action, parts, structure.flatten_up_to(action)))).sum()

    @lenient()
    def propose(self, obs: Obs, *, key: Key) -> tuple[Action, list[Array], Scalar]:
        parts, structure = self._parts(obs)
        depths = self._depths(parts, obs)
        keys = split(key, len(parts))
        learned = list(map(_Part.first, parts, depths))
        draws = [part.sample(key)[0] for part, key in zip(learned, keys)]
        actions = [part.forward(x, depth)[0] for part, x, depth in zip(parts, draws, depths)]
        log_prob = jnp.stack(list(map(_Part.log_prob, learned, draws))).sum()
        return structure.unflatten(map(_Part.as_action, parts, actions)), draws, log_prob

    @lenient()
    def assess(self, obs: Obs, draw: list[Array], *, key: Key) -> tuple[Scalar, Scalar]:
        parts, _ = self._parts(obs, key)
        learned = map(_Part.first, parts, self._depths(parts, obs))
        log_probs = map(_Part.log_prob, learned, draw)
        entropies = map(_Part.entropy, parts, split(extra_key(key, "distribution"), len(parts)))
        return jnp.stack(list(log_probs)).sum(), jnp.stack(list(entropies)).sum()
