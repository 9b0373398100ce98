"""A gated transformer over a window of past steps, as a recurrent cell."""

from typing import TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from ..backend._random import split
from ..support._arguments import as_count
from ..support._tree import default_float, replace
from ..support._types import Count, Key
from . import _gated_cells as gated
from ._mlp import Linear, cast

_KEEPING_BIAS = 2.0  # With it a gate starts near the identity, as Parisotto et al. found it must.
_WEIGHT_INIT = jax.nn.initializers.lecun_normal()

AttentionState: TypeAlias = tuple[
    Float[Array, " hidden_size"], Float[Array, "layers past latent_size"], Integer[Array, ""]
]
"""The last output, each layer's latents with the newest last, and how many are this episode's."""


@final
class _Layer(eqx.Module):
    """Attention and an MLP, each joined to the stream by a GRU's gates in place of a sum."""

    to_latent: Linear
    to_queries: Linear
    from_heads: Linear
    distance_bias: Float[Array, "heads window"]
    attention_gate: eqx.nn.GRUCell
    hidden: Linear
    from_hidden: Linear
    mlp_gate: eqx.nn.GRUCell

    def __init__(self, size: int, window: int, num_heads: int, latent_size: int, *, key: Key):
        keys = split(key, 7)
        heads_size = num_heads * latent_size
        self.to_latent = Linear(size, latent_size, weight_init=_WEIGHT_INIT, key=keys[0])
        self.to_queries = Linear(size, heads_size, weight_init=_WEIGHT_INIT, key=keys[1])
        self.from_heads = Linear(heads_size, size, weight_init=_WEIGHT_INIT, key=keys[2])
        self.distance_bias = _first_distance_bias(num_heads, window)
        self.attention_gate = _gate(size, keys[3])
        self.hidden = Linear(size, size, weight_init=_WEIGHT_INIT, key=keys[4])
        self.from_hidden = Linear(size, size, weight_init=_WEIGHT_INIT, key=keys[5])
        self.mlp_gate = _gate(size, keys[6])

    def __call__(
        self,
        x: Float[Array, " size"],
        past: Float[Array, "past latent_size"],
        distances: Integer[Array, " past"],
        reach: Integer[Array, ""],
    ) -> Float[Array, " size"]:
        """One step, which sees itself and the `past` at `distances` from 1 to `reach`."""
        num_heads, window = self.distance_bias.shape
        # The latents come from the stream without a norm, so that a rare input stands out in them.
        latent = self.to_latent(x)
        queries = self.to_queries(_normalize(x)).reshape(num_heads, -1) / len(latent) ** 0.5
        bias = cast(self.distance_bias, x.dtype)
        is_visible = (distances >= 1) & (distances <= reach)
        logits = queries @ past.T + bias[:, jnp.clip(distances, 0, window - 1)]
        logits = jnp.where(is_visible[None], logits, -jnp.inf)
        own_logits = (queries @ latent + bias[:, 0])[:, None]
        # A softmax over both, written out so that no step copies the past to append its own latent.
        highest = jax.lax.stop_gradient(jnp.maximum(logits.max(1, keepdims=True), own_logits))
        weights = jnp.exp(logits - highest)
        own_weights = jnp.exp(own_logits - highest)
        total = weights.sum(1, keepdims=True) + own_weights
        heads = (weights @ past + own_weights * latent[None]) / total
        x = gated.step(self.attention_gate, jax.nn.relu(self.from_heads(heads.ravel())), x)
        hidden = jax.nn.relu(self.hidden(_normalize(x)))
        return gated.step(self.mlp_gate, jax.nn.relu(self.from_hidden(hidden)), x)


@final
class AttentionCell(eqx.Module):
    """A gated transformer (GTrXL; Parisotto et al., 2020) over the latest steps of an episode.

    A GRU has to carry an input through every later step, and learns to only if a gradient goes back
    that far. This cell can look up any step in its window, also one from before the sequence that
    it trains on. It trains on all steps of a sequence in parallel.

    Each layer keeps one short latent for each step, which is both key and value for all heads, as
    in multi-head latent attention (DeepSeek-AI, 2024). A run stores the state with its steps, and
    that has `num_layers * window * latent_size` floats. Position enters through a learned bias for
    each head and distance, which begins as ALiBi's (Press et al., 2022).

    Args:
        input_size: The length of an input.
        hidden_size: The width of the layers, and the length of the output.
        window: How many steps a layer attends to, the present one included.
        num_layers: Each has attention and an MLP.
        num_heads: At first they range from one that sees a few steps to one that sees all alike.
        latent_size: The length of what is kept of a step.
        key: For the initial weights.

    Example:
        ```python
        run = rl.presets.ppo(env, recurrent=rl.AttentionCell, key=key)
        ```
    """

    embedding: Linear
    layers: tuple[_Layer, ...]
    input_size: int = eqx.field(static=True)
    hidden_size: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    latent_size: int = eqx.field(static=True)

    def __init__(
        self,
        input_size: Count,
        hidden_size: Count,
        *,
        window: Count = 256,
        num_layers: Count = 1,
        num_heads: Count = 4,
        latent_size: Count = 16,
        key: Key,
    ):
        self.input_size = as_count(input_size, "input_size")
        self.hidden_size = as_count(hidden_size, "hidden_size")
        self.window = as_count(window, "window", minimum=2)
        self.latent_size = as_count(latent_size, "latent_size")
        sizes = self.hidden_size, self.window, as_count(num_heads, "num_heads"), self.latent_size
        embedding_key, *layer_keys = split(key, 1 + as_count(num_layers, "num_layers"))
        self.embedding = Linear(
            self.input_size, self.hidden_size, weight_init=_WEIGHT_INIT, key=embedding_key
        )
        self.layers = tuple(_Layer(*sizes, key=layer_key) for layer_key in layer_keys)

    def initial_state(self) -> AttentionState:
        """That of an episode's start, with nothing to attend to."""
        output = jnp.zeros(self.hidden_size, default_float())
        latents = jnp.zeros((len(self.layers), self.window - 1, self.latent_size), default_float())
        return output, latents, jnp.zeros((), jnp.int32)

    def __call__(self, x: Float[Array, " input_size"], state: AttentionState) -> AttentionState:
        """The next state, which begins with the output."""
        _, latents, count = state
        distances = jnp.arange(self.window - 1, 0, -1, dtype=jnp.int32)
        x = self.embedding(x)
        kept = []
        for layer, past in zip(self.layers, latents):
            kept.append(jnp.concatenate([past[1:], layer.to_latent(x)[None]]))
            x = layer(x, past, distances, count)
        return x, jnp.stack(kept), jnp.minimum(count + 1, self.window - 1)

    def sequence(
        self,
        inputs: Float[Array, "steps input_size"],
        next_inputs: Float[Array, "steps input_size"],
        state: AttentionState,
        ends: Bool[Array, " steps"],
    ) -> tuple[
        Float[Array, "steps hidden_size"], Float[Array, "steps hidden_size"], AttentionState
    ]:
        """What calls for all `inputs` give, with a fresh state after each step that `ends`.

        Returns each step's output, the output of one further call from each step's state on its
        entry of `next_inputs`, and the state after the last step.
        """
        _, latents, count = state
        longest = self.window - 1
        steps = jnp.arange(len(inputs), dtype=jnp.int32)
        is_start = jnp.concatenate([jnp.zeros(1, bool), ends[:-1]])
        ages = steps - jax.lax.cummax(jnp.where(is_start, steps, -count))
        reach = jnp.minimum(ages, longest)
        next_reach = jnp.minimum(ages + 1, longest)
        times = jnp.arange(-longest, len(inputs), dtype=jnp.int32)
        distances = steps[:, None] - times[None]
        outputs = jax.vmap(self.embedding)(inputs)
        next_outputs = jax.vmap(self.embedding)(next_inputs)
        kept = []
        for layer, before in zip(self.layers, latents):
            past = jnp.concatenate([before, jax.vmap(layer.to_latent)(outputs)])
            past = jnp.nan_to_num(past)  # A weight of 0 would let a NaN into the next episode.
            kept.append(past[-longest:])
            each_step = jax.vmap(layer, (0, None, 0, 0))
            outputs = each_step(outputs, past, distances, reach)
            next_outputs = each_step(next_outputs, past, distances + 1, next_reach)
        is_of_episode = jnp.arange(longest, 0, -1, dtype=jnp.int32) <= next_reach[-1]
        latents = jnp.where(is_of_episode[None, :, None], jnp.stack(kept), 0)
        return outputs, next_outputs, (outputs[-1], latents, next_reach[-1])


def _normalize(x: Float[Array, " size"]) -> Float[Array, " size"]:
    """A layer norm without a gain or a bias, since a linear layer follows."""
    return jax.nn.standardize(x, variance=x.var(keepdims=True))


def _gate(size: int, key: Key) -> eqx.nn.GRUCell:
    cell = eqx.nn.GRUCell(size, size, key=key)
    assert cell.bias is not None
    return replace(cell, bias=cell.bias.at[size : 2 * size].set(_KEEPING_BIAS))


def _first_distance_bias(num_heads: int, window: int) -> Float[Array, "heads window"]:
    """Each head's attention decays over a span of its own: from the whole window down to a step."""
    spans = np.geomspace(4 * window, 1, num_heads)
    return jnp.asarray(-np.arange(window)[None] / spans[:, None], default_float())
