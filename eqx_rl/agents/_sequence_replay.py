"""How a Q-agent with a memory reads windows of a buffer, after R2D2 (Kapturowski et al., 2019)."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core._arguments import as_coefficient, as_count
from ..core._data import StoredMemory, Transition, first_steps, flatten_steps
from ..core._policy import Memory
from ..core._tree import map_arrays
from ..core._types import Coefficient, Count, Key, Number, Tree
from ..networks._recurrent import has_memory, memory_after, refuse_without_memory, replay

_LENGTH, _BURN_IN, _PRIORITY_MIX = 32, 8, 0.9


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

    def replay(self, network: Tree, windows: Transition, key: Key) -> tuple[Tree, Transition]:
        """`replay` of the steps after the burn-in, which makes the stored memory this network's.

        It takes `[batch, window]`, and gives `[steps, batch]`.
        """
        if not isinstance(windows.extras, StoredMemory):
            raise ValueError(
                "An agent with a memory needs the `extras` of its own `step`: build the buffer "
                "from `rl.example_transition(env, agent)`, and store what `step` gives."
            )
        memory = first_steps(windows.extras.memory)
        if self.burn_in:
            early = jax.tree.map(lambda x: x[:, : self.burn_in].swapaxes(0, 1), windows)
            memory = memory_after(map_arrays(jax.lax.stop_gradient, network), early, memory)
        return replay(network, self.after_burn_in(windows), memory, key)

    def after_burn_in(self, windows: Tree) -> Tree:
        return jax.tree.map(lambda x: x[:, self.burn_in :].swapaxes(0, 1), windows)

    def windows_from_each_step(self, steps: Tree) -> Tree:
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
