"""How an agent with a memory reads windows of a buffer, after R2D2 (Kapturowski et al., 2019)."""

import functools
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..backend._data_axis import spread
from ..backend._random import split
from ..core._calls import map_batch
from ..core._data import StoredMemory, Transition, first_steps, flatten_steps, stand_ins
from ..core._policy import Memory
from ..core._sums import mean_where
from ..core._weights import detach
from ..losses._td import Metrics
from ..networks._mlp import shares_noise
from ..networks._recall import (
    has_memory,
    memory_after,
    refuse_without_memory,
    replay,
    with_readers,
    without_features,
)
from ..support._arguments import as_coefficient, as_count
from ..support._tree import replace
from ..support._types import Coefficient, Count, Key, Network, Number, Obs, Scalar, Tree

_LENGTH = 32
_BURN_IN = 8
_PRIORITY_MIX = 0.9


class Estimates(NamedTuple):
    """An observation, with the online and the target network's outputs for it as constants."""

    obs: Obs  # As the environment gave it.
    recalled: Obs  # As the network takes it: with the features from any memory.
    online: Float[Array, "..."]
    target: Float[Array, "..."]


class StepLoss(NamedTuple):
    """The loss of one step, and what is recorded of it."""

    loss: Array
    q_value: Array
    td_error: Array
    metrics: Metrics

    @staticmethod
    def over_lengths(each: "list[StepLoss]") -> "StepLoss":
        """For returns of several lengths: the sum of their losses, and the means of the rest."""
        total = jax.tree.map(lambda *terms: functools.reduce(jnp.add, terms), *each)
        means = jax.tree.map(lambda x: x / len(each), total)
        return means._replace(loss=total.loss)


class Losses(NamedTuple):
    """The losses of a batch, and the `network` and the `steps` that an `aux_loss` is given."""

    losses: Float[Array, " batch"]
    priorities: Float[Array, " batch"]
    q_value: Scalar
    td_error: Scalar
    metrics: Metrics
    network: Network
    steps: Transition

    @staticmethod
    def of_steps(each: StepLoss, network: Network, steps: Transition) -> "Losses":
        """For a batch with one step to learn from in each sample."""
        _, q_value, td_error, metrics = jax.tree.map(jnp.mean, each)
        return Losses(each.loss, each.loss, q_value, td_error, metrics, network, steps)


class RecalledWindows(NamedTuple):
    """An n-step window from each step of a batch's sequences, as `[length * batch, n]`.

    The observations have their features, so an agent learns from these as one without a memory
    does. A step that is not real is replaced with one that is, to keep it out of a batch norm.
    """

    windows: Transition
    mask: Bool[Array, "rows n"]
    is_real: Bool[Array, "length batch"]

    def by_sequence(self, values: Float[Array, " rows"]) -> Float[Array, "length batch"]:
        """A value for each window, in the place of its step. One that is not real has 0."""
        return jnp.where(self.is_real, values.reshape(self.is_real.shape), 0)


@final
class SequenceReplay(eqx.Module):
    """A window is `burn_in` steps, `length` steps to learn from, and the steps of their returns."""

    priority_mix: Coefficient
    length: int = eqx.field(static=True)
    burn_in: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    @staticmethod
    def of(
        network: Network,
        length: Count | None = None,
        burn_in: Count | None = None,
        stride: Count | None = None,
        priority_mix: Number | None = None,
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

    def window(self, n_steps: int) -> int:
        """The steps to sample, for returns of this length."""
        return self.burn_in + self.length + n_steps - 1

    def store(self, memory: Memory) -> StoredMemory:
        return StoredMemory(memory, self.stride)

    def losses(
        self, agent: Tree, network: Network, windows: Transition, mask: Array, key: Key
    ) -> Losses:
        """The agent's own loss for each step. Its target network has a memory of its own."""
        online_key, target_key, next_key, step_key = split(key, 4)
        network, steps = self._replay(network, agent.q_network, windows, online_key)
        target = agent.target_network
        target, target_steps = self._replay(target, target, windows, target_key)
        online = with_readers(agent.q_network)
        shared_key = shares_noise(network)

        def outputs(obs: Obs, target_obs: Obs, key: Key) -> tuple[Array, Array]:
            online_key, target_key = split(key)
            online_outputs = agent.outputs(online, obs, online_key)
            return online_outputs, agent.outputs(target, target_obs, target_key)

        def estimates(obs: Obs, target_obs: Obs) -> Estimates:
            """Once for each step, and not for each of the windows that it lies in."""
            flat = spread(detach(flatten_steps((obs, target_obs))))
            results = map_batch(outputs, *flat, key=next_key, shared_key=shared_key)
            online, target = (x.reshape(steps.reward.shape + x.shape[1:]) for x in results)
            return Estimates(without_features(obs), obs, online, target)

        def step_loss(window: Transition, mask: Array, key: Key) -> StepLoss:
            return agent.step_loss(network, window, mask, lambda estimates: estimates, key)

        is_real = self._is_real(windows, mask)
        # With estimates in the place of its observations, an n-step window needs no memory.
        estimated = replace(
            steps,
            obs=estimates(steps.obs, target_steps.obs),
            next_obs=estimates(steps.next_obs, target_steps.next_obs),
        )
        n_step_windows = spread(self._window_from_each_step((estimated, is_real)))
        each = map_batch(step_loss, *n_step_windows, key=step_key, shared_key=shared_key)
        steps, is_real = jax.tree.map(lambda x: x[: self.length], (steps, is_real))
        each = jax.tree.map(lambda x: jnp.where(is_real, x.reshape(is_real.shape), 0), each)
        return self.summed_up(each, is_real, mask, network, flatten_steps(steps))

    def summed_up(
        self, each: StepLoss, is_real: Array, mask: Array, network: Network, steps: Transition
    ) -> Losses:
        """The batch's `Losses`, from those of its steps `[length, batch]`, 0 where not real."""
        _, q_value, td_error, metrics = jax.tree.map(lambda x: mean_where(x, is_real), each)
        priorities = self.priorities(each.loss, mask[:, -1])
        return Losses(each.loss.mean(0), priorities, q_value, td_error, metrics, network, steps)

    def recalled_windows(
        self, network: Network, constant: Network, windows: Transition, mask: Array, key: Key
    ) -> RecalledWindows:
        """A batch as `network` sees it. Gradients reach that through each `obs`, and no `next_obs`.

        `constant` has the same weights, as the loss is not differentiated by them.
        """
        _, steps = self._replay(network, constant, windows, key)
        steps = replace(steps, next_obs=detach(steps.next_obs), extras=None)
        is_real = self._is_real(windows, mask)
        each_step = self._window_from_each_step((steps, is_real))
        is_real = is_real[: self.length]
        rows = stand_ins(is_real.ravel())
        n_step_windows, n_step_mask = spread(jax.tree.map(lambda x: x[rows], each_step))
        return RecalledWindows(n_step_windows, n_step_mask, is_real)

    def _is_real(self, windows: Transition, mask: Array) -> Bool[Array, "steps batch"]:
        if windows.active is None:
            return self._after_burn_in(mask)
        return self._after_burn_in(mask & windows.active)

    def _replay(
        self, network: Network, constant: Network, windows: Transition, key: Key
    ) -> tuple[Network, Transition]:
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

    def priorities(
        self, losses: Float[Array, "steps batch"], is_whole: Bool[Array, " batch"]
    ) -> Float[Array, " batch"]:
        """A mix of each sequence's largest and mean loss: a mean alone would dilute a surprise.

        A window that passes the newest step gets the batch's highest, so as to be drawn again.
        """
        mixed = self.priority_mix * losses.max(0) + (1 - self.priority_mix) * losses.mean(0)
        return jnp.where(is_whole, mixed, mixed.max())
