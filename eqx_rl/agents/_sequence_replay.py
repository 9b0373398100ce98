"""How a Q-agent with a memory reads windows of a buffer, after R2D2 (Kapturowski et al., 2019)."""

from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..backend._data_axis import spread
from ..backend._random import split
from ..core._calls import map_batch
from ..core._data import StoredMemory, Transition, first_steps, flatten_steps
from ..core._policy import Memory
from ..core._sums import mean_where
from ..networks._layers import shares_noise
from ..networks._recall import (
    has_memory,
    memory_after,
    refuse_without_memory,
    replay,
    with_readers,
)
from ..support._arguments import as_coefficient, as_count
from ..support._gradients import detach
from ..support._tree import replace
from ..support._types import Coefficient, Count, Key, Number, Obs, Scalar, Tree

_LENGTH, _BURN_IN, _PRIORITY_MIX = 32, 8, 0.9


class Losses(NamedTuple):
    """The losses of a batch, and the `network` and the `steps` that an `aux_loss` is given."""

    losses: Float[Array, " batch"]
    priorities: Float[Array, " batch"]
    q_value: Scalar
    td_error: Scalar
    network: Tree
    steps: Transition


@final
class SequenceReplay(eqx.Module):
    """A window is `burn_in` steps, `length` steps to learn from, and the steps of their returns."""

    priority_mix: Coefficient
    length: int = eqx.field(static=True)
    burn_in: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    @staticmethod
    def of(
        network: Tree,
        length: Count | None,
        burn_in: Count | None,
        stride: Count | None,
        priority_mix: Number | None,
    ) -> "SequenceReplay | None":
        """From an agent's arguments. A network without memory needs none."""
        if not has_memory(network):
            return refuse_without_memory(
                sequence_length=length, burn_in=burn_in, stride=stride, priority_mix=priority_mix
            )
        length = as_count(_LENGTH if length is None else length, "sequence_length")
        burn_in = as_count(_BURN_IN if burn_in is None else burn_in, "burn_in", minimum=0)
        stride = as_count(-(-length // 2) if stride is None else stride, "stride")
        if stride > length:
            raise ValueError(
                f"With sequences of {length} steps that begin every {stride}, some steps would "
                "never be learned from: keep `stride` at most `sequence_length`."
            )
        mix = _PRIORITY_MIX if priority_mix is None else priority_mix
        return SequenceReplay(
            as_coefficient(mix, "priority_mix", high=1.0), length, burn_in, stride
        )

    def store(self, memory: Memory) -> StoredMemory:
        return StoredMemory(memory, self.stride)

    def losses(
        self, agent: Tree, network: Tree, windows: Transition, mask: Array, key: Key
    ) -> Losses:
        """The agent's own loss for each step. Its target network has a memory of its own."""
        online_key, target_key, next_key, step_key = split(key, 4)
        network, steps = self._replay(network, agent.q_network, windows, online_key)
        target = agent.target_network
        target, target_steps = self._replay(target, target, windows, target_key)
        chooser, shared = with_readers(agent.q_network), shares_noise(network)

        def bootstrap(obs: Obs, target_obs: Obs, key: Key) -> Array:
            return agent._bootstrap((chooser, obs), (target, target_obs), split(key))

        def step_loss(window: Transition, mask: Array, key: Key) -> tuple[Scalar, ...]:
            return agent._step_loss(network, window, mask, lambda output: output, key)

        successors = detach(flatten_steps((steps.next_obs, target_steps.next_obs)))
        outputs = map_batch(bootstrap, *spread(successors), key=next_key, shared_key=shared)
        outputs = outputs.reshape(steps.reward.shape + outputs.shape[1:])
        is_real = self._after_burn_in(mask if windows.active is None else mask & windows.active)
        # With what it bootstraps from in the place of `next_obs`, an n-step window needs no memory.
        each = self._window_from_each_step((replace(steps, next_obs=outputs), is_real))
        results = map_batch(step_loss, *spread(each), key=step_key, shared_key=shared)
        steps, is_real = jax.tree.map(lambda x: x[: self.length], (steps, is_real))
        losses, values, errors = (jnp.where(is_real, x.reshape(is_real.shape), 0) for x in results)
        means = mean_where(values, is_real), mean_where(errors, is_real)
        priorities = self._priorities(losses, mask[:, -1])
        return Losses(losses.mean(0), priorities, *means, network, flatten_steps(steps))

    def _replay(
        self, network: Tree, constant: Tree, windows: Transition, key: Key
    ) -> tuple[Tree, Transition]:
        """`replay` of the steps after the burn-in, which makes the stored memory this network's.

        The burn-in uses `constant`, the same weights as the loss is not differentiated by.
        """
        if not isinstance(windows.extras, StoredMemory):
            raise ValueError(
                "An agent with a memory needs the `extras` of its own `step`: build the buffer "
                "from `rl.example_transition(env, agent)`, and store what `step` gives."
            )
        memory = first_steps(windows.extras.memory)
        if self.burn_in:
            early = jax.tree.map(lambda x: x[:, : self.burn_in].swapaxes(0, 1), windows)
            memory = memory_after(constant, early, memory)
        return replay(network, self._after_burn_in(windows), memory, key)

    def _after_burn_in(self, windows: Tree) -> Tree:
        """From arrays `[batch, window]`, their later steps as `[steps, batch]`."""
        return jax.tree.map(lambda x: x[:, self.burn_in :].swapaxes(0, 1), windows)

    def _window_from_each_step(self, steps: Tree) -> Tree:
        """Arrays `[length + n - 1, batch]` as the n-step windows `[length * batch, n]`."""

        def shifted(x: Array) -> Array:
            return jnp.stack([x[i : i + self.length] for i in range(len(x) - self.length + 1)], 2)

        return flatten_steps(jax.tree.map(shifted, steps))

    def _priorities(
        self, losses: Float[Array, "steps batch"], is_whole: Bool[Array, " batch"]
    ) -> Float[Array, " batch"]:
        """A mix of each sequence's largest and mean loss: a mean alone would dilute a surprise.

        A window that passes the newest step gets the batch's highest, so as to be drawn again.
        """
        mixed = self.priority_mix * losses.max(0) + (1 - self.priority_mix) * losses.mean(0)
        return jnp.where(is_whole, mixed, mixed.max())
