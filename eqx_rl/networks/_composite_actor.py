"""A network that chooses several actions at once."""

from typing import TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..backend._kernels import argmax, log_softmax
from ..backend._random import split
from ..core._data import unmask
from ..core._masks import mask_logits, masks_of
from ..core._spaces import Space, flatten_space, is_continuous
from ..support._arguments import as_constant
from ..support._tree import TreeDef, conform
from ..support._types import (
    Action,
    Activation,
    ComputeDtype,
    Counts,
    Initializer,
    Key,
    Number,
    Obs,
    Scalar,
)
from . import _densities as densities
from ._action_vectors import DiscretePart, refuse_without_actions, space_of_parts
from ._bounds import Bounds
from ._mlp import with_small_output
from ._network import AbstractNetwork
from ._roles import BodyFunction, EncoderFunction

Draw: TypeAlias = tuple[list[Array], Array | None]
"""The indices chosen in each discrete part, and the Gaussian draw of all the continuous ones."""


@final
class CompositeActor(AbstractNetwork):
    """An actor for `PPO` in a dict or tuple of actions, which may be discrete and continuous.

    Given the observation, the parts are independent, so their log-probabilities and entropies add
    up. A `Discrete` part, and each entry of a `Box` of integers, has a softmax over its legal
    values. A `Box` of floats has a squashed Gaussian, as in `GaussianActor`.

    By default `hidden` is `(64, 64)`, or none after a `body`.

    Args:
        observation_space: Any space. If it is `Masked`, each part's mask is respected.
        action_space: Any space whose boxes are bounded.
        std: The first deviation of the continuous parts; by default 1.
        std_gain: As in `GaussianActor`; by default 1.

    The other arguments are those of `GaussianActor`.

    Example:
        ```python
        actions = {"gear": rl.Discrete(3), "throttle": rl.Box(0, 1, (1,))}
        actor = rl.CompositeActor(env.observation_space, actions, key=key)
        ```
    """

    _bounds: Bounds | None
    min_std: float = eqx.field(static=True)
    std_gain: float = eqx.field(static=True)
    _parts: tuple[DiscretePart | None, ...] = eqx.field(static=True)
    _structure: TreeDef = eqx.field(static=True)

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        activation: Activation = jax.nn.relu,
        std: Number | None = None,
        min_std: Number = 0.05,
        std_gain: Number | None = None,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        parts, structure = flatten_space(action_space)
        boxes = list(filter(is_continuous, parts))
        self._bounds = bounds = Bounds(tuple(boxes), "CompositeActor") if boxes else None
        if bounds is None:
            refuse_without_actions("continuous", std=std, std_gain=std_gain)
        self.min_std = as_constant(min_std, "min_std", 1e-9, 1.0)
        if std_gain is None:
            self.std_gain = 1.0
        else:
            self.std_gain = as_constant(std_gain, "std_gain", 1e-9, 1e9)
        self._parts = tuple(None if is_continuous(x) else DiscretePart.of(x) for x in parts)
        self._structure = TreeDef(structure)
        bias = jnp.zeros(sum(part.outputs for part in self._discrete))
        if bounds is not None:
            if std is None:
                std = 1
            first = densities.gaussian_outputs(std, self.min_std, bounds.size, self.std_gain)
            bias = jnp.concatenate([bias, first])
        self._build(
            observation_space,
            len(bias),
            encoder,
            body,
            hidden,
            key,
            usual_hidden=(64, 64),
            activation=activation,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            conv_norm=conv_norm,
        )
        self._note_starts(action_space)
        self.mlp = with_small_output(self.mlp, bias)

    @property
    def _discrete(self) -> list[DiscretePart]:
        return [part for part in self._parts if part is not None]

    def _choices(self, obs: Obs) -> list[int | None]:
        return [None if part is None else part.n for part in self._parts]

    def _known_actions(self) -> Space:
        return space_of_parts(self._parts, self._bounds, self._structure)

    def _heads(
        self, obs: Obs, key: Key | None = None
    ) -> tuple[list[Float[Array, "_entries _values"]], tuple[Array, Array] | None]:
        """The log-probabilities of each discrete part, and the Gaussian's mean and deviation."""
        ends = np.cumsum([part.outputs for part in self._discrete], dtype=int)
        *logits, rest = jnp.split(self._outputs(obs, key), ends)
        masks = masks_of(unmask(obs)[1], self._structure.skeleton())
        masks = [mask for mask, part in zip(masks, self._parts) if part is not None]
        log_probs = [
            jax.vmap(log_softmax)(mask_logits(x.reshape(*part.shape, -1), mask).reshape(-1, part.n))
            for x, mask, part in zip(logits, masks, self._discrete)
        ]
        if self._bounds is None:
            return log_probs, None
        return log_probs, densities.gaussian(rest, self.min_std, self.std_gain)

    def _action(self, draw: Draw) -> Action:
        indices = iter(draw[0])
        continuous = iter(())
        if self._bounds is not None and draw[1] is not None:
            continuous = iter(self._bounds.from_unit(jnp.tanh(draw[1])))
        return self._structure.unflatten(
            next(continuous) if part is None else part.value(next(indices)) for part in self._parts
        )

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Action:
        """The likeliest discrete parts, and the Gaussian's mean for the rest. It ignores `key`."""
        log_probs, gaussian = self._heads(obs)
        return self._action(([jax.vmap(argmax)(x) for x in log_probs], gaussian and gaussian[0]))

    def log_prob(self, obs: Obs, action: Action, *, key: Key | None = None) -> Scalar:
        """The log-probability of a given action. Continuous parts count as in `GaussianActor`."""
        log_probs, gaussian = self._heads(obs, key)
        like = jax.eval_shape(lambda: self(obs))
        pairs = list(zip(jax.tree.leaves(conform(action, like, "action")), self._parts))
        indices = [
            x.ravel().astype(jnp.int32) - part.least for x, part in pairs if part is not None
        ]
        log_prob = _assess(log_probs, None, (indices, None))[0]
        if gaussian is None or self._bounds is None:
            return log_prob
        unit = self._bounds.to_unit(tuple(x for x, part in pairs if part is None))
        return log_prob + densities.of_squashed(*gaussian, unit)

    def propose(self, obs: Obs, *, key: Key) -> tuple[Action, Draw, Scalar]:
        """An action, the draw that it was made from, and that draw's log-probability."""
        log_probs, gaussian = self._heads(obs)
        gaussian_key, *keys = split(key, 1 + len(log_probs))
        choose = jax.vmap(densities.draw_category)
        indices = [choose(x, split(key, len(x))) for x, key in zip(log_probs, keys)]
        draw = indices, gaussian and densities.draw_gaussian(*gaussian, gaussian_key)[0]
        return self._action(draw), draw, _assess(log_probs, gaussian, draw)[0]

    def assess(self, obs: Obs, draw: Draw, *, key: Key | None = None) -> tuple[Scalar, Scalar]:
        """The log-probability of an earlier `draw`, and the entropy. A key turns dropout on."""
        return _assess(*self._heads(obs, key), draw)


def _assess(
    log_probs: list[Array], gaussian: tuple[Array, Array] | None, draw: Draw
) -> tuple[Scalar, Scalar]:
    log_prob = entropy = jnp.zeros(())
    if gaussian is not None and draw[1] is not None:
        log_prob, entropy = densities.assess_gaussian(*gaussian, draw[1])
    for rows, indices in zip(log_probs, draw[0]):
        log_prob += jax.vmap(densities.of_category)(rows, indices).sum()
        entropy += jax.vmap(densities.categorical_entropy)(rows).sum()
    return log_prob, entropy
