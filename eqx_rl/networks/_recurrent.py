"""An encoder with a memory, and how an agent calls a network that holds one.

The agent first runs each such encoder itself: one step in acting, whole sequences in learning. It
then calls the network on a `Recalled` observation, with a `_Reader` in the encoder's place. So the
rest of a network, and of a loss, is the same with memory as without.
"""

import itertools
from typing import NoReturn, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._arguments import as_count
from ..core._calls import extra_key, map_batch
from ..core._data import Transition, flatten_steps
from ..core._data_axis import spread
from ..core._policy import Memory
from ..core._random import split
from ..core._spaces import Space, remask, unmask, zeros
from ..core._structure import conform, holds
from ..core._tree import replace, select
from ..core._types import Count, Key, Obs, T, Tree
from ._cell_scans import scan_cell
from ._cells import check_cell, first_state, is_cell_maker, make_cell, next_state, output_of
from ._encoder import Encoder
from ._layers import Linear
from ._parts import encode, output_size
from ._roles import Cell, EncoderFunction

_USUAL_SIZE = 64


@final
class RecurrentEncoder(eqx.Module):
    """An encoder with a memory of the episode so far. Give it to a network as `encoder=`.

    An observation goes through `encoder`, one layer with ReLU, and `cell`, whose output is the
    result. `PPO`, `PQN`, `DQN`, `CategoricalDQN` and `QuantileDQN` carry the cell's state as their
    memory, and learn through time.

    Args:
        observation_space: Any space.
        cell: `eqx.nn.GRUCell`, `eqx.nn.LSTMCell`, `MinGRUCell` or a class like them; or a cell that
            you have built, of any sizes.
        encoder: Your own module from an observation to a vector. By default, an `Encoder`.
        size: With a class, the cell's `input_size` and `hidden_size`; by default 64.
        key: For the initial weights.

    Example:
        ```python
        spaces = env.observation_space, env.action_space
        memory = rl.RecurrentEncoder(spaces[0], eqx.nn.LSTMCell, key=key)
        agent = rl.PQN(rl.QNetwork(*spaces, encoder=memory, hidden=(64,), key=key))
        ```
    """

    encoder: Tree
    linear: Linear
    cell: Tree

    def __init__(
        self,
        observation_space: Space,
        cell: Cell = eqx.nn.GRUCell,
        *,
        encoder: EncoderFunction | None = None,
        size: Count | None = None,
        key: Key,
    ):
        encoder_key, linear_key, cell_key = split(key, 3)
        if is_cell_maker(cell):
            cell = make_cell(
                cell, _USUAL_SIZE if size is None else as_count(size, "size"), cell_key
            )
        elif size is not None:
            raise TypeError("A cell that is already built has its own size: leave `size` out.")
        check_cell(cell)
        self.cell = cell
        if encoder is None:
            self.encoder = Encoder(observation_space, key=encoder_key)
            features = self.encoder.size
        else:
            obs = zeros(unmask(observation_space)[0])
            self.encoder, features = (
                encoder,
                output_size(encoder, "encoder", obs, "one observation"),
            )
        self.linear = Linear(features, self.cell.input_size, key=linear_key)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self.cell.hidden_size

    def start(self) -> Tree:
        """The cell's state at the start of an episode."""
        return first_state(self.cell)

    def step(
        self, obs: Obs, state: Tree, *, key: Key | None = None
    ) -> tuple[Float[Array, " size"], Tree]:
        """The features of one observation, and the next state. `key` is for `encoder`'s dropout."""
        state = next_state(self.cell, self._cell_input(obs, key), state)
        return output_of(state), state

    def _cell_input(self, obs: Obs, key: Key | None) -> Array:
        return jax.nn.relu(self.linear(encode(self.encoder, obs, key)))

    def _cell_inputs(self, obs: Obs, key: Key | None) -> Float[Array, "_steps input_size"]:
        obs = spread(flatten_steps(obs))
        if key is None:
            return jax.vmap(self._cell_input, (0, None))(obs, None)
        return map_batch(self._cell_input, obs, key=key)

    def _states(self, steps: Transition, first: Tree, key: Key | None) -> Tree:
        """The state after each `obs`, for `steps` with axes `[steps, sequences]`."""
        ends = _ends(steps)
        inputs = self._cell_inputs(steps.obs, key).reshape(*ends.shape, -1)
        return scan_cell(self.cell, inputs, first, ends)

    def _replay(self, steps: Transition, first: Tree, key: Key | None) -> tuple[Array, Array]:
        """The features of each `obs` and of each `next_obs`."""
        states = self._states(steps, first, key)
        # One more step from each state, since after an end the next `obs` is no successor.
        step = jax.vmap(lambda x, state: output_of(next_state(self.cell, x, state)))
        ahead = step(self._cell_inputs(steps.next_obs, key), flatten_steps(states))
        return output_of(states), ahead.reshape(output_of(states).shape)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> NoReturn:
        raise TypeError(
            "A `RecurrentEncoder` needs its memory, so a plain call is not enough. Make it the "
            "`encoder` of a network of PPO, PQN, DQN, CategoricalDQN or QuantileDQN, and act with "
            "the agent's `start` and `step`. It cannot go inside another one: stack cells instead."
        )


@final
class Recalled(eqx.Module):
    """An observation, with the `features` that each of an agent's recurrent encoders gave it."""

    obs: Obs
    features: tuple[Array, ...]


@final
class _Reader(eqx.Module):
    """Stands in for a `RecurrentEncoder` that has been run, with its weights and attributes."""

    source: RecurrentEncoder
    index: int = eqx.field(static=True)

    def __getattr__(self, name: str) -> Tree:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Array:
        if not isinstance(recalled := unmask(obs)[0], Recalled):
            raise TypeError(
                "A network must hand its `RecurrentEncoder` the very observation that it was "
                "given. To change the observation first, do so in that encoder's own `encoder=`."
            )
        return recalled.features[self.index]


def _is_recurrent(node: object) -> bool:
    return isinstance(node, RecurrentEncoder)


def _encoders(networks: Tree) -> list[RecurrentEncoder]:
    return list(filter(_is_recurrent, jax.tree.leaves(networks, is_leaf=_is_recurrent)))


def with_readers(networks: T) -> T:
    index = itertools.count()
    swap = lambda node: _Reader(node, next(index)) if _is_recurrent(node) else node  # noqa: E731
    return jax.tree.map(swap, networks, is_leaf=_is_recurrent)


def _with_features(obs: Obs, features: tuple[Array, ...]) -> Obs:
    return remask(Recalled(unmask(obs)[0], features), obs)


def _ends(steps: Transition) -> Array:
    return jnp.logical_or(steps.terminated, steps.truncated)


def has_memory(networks: Tree) -> bool:
    return holds(networks, RecurrentEncoder)


def refuse_without_memory(**settings: object) -> None:
    if given := [name for name, x in settings.items() if x is not None]:
        raise TypeError(
            f"`{given[0]}` is for a network with a memory, and there is none. Leave it out, or "
            "give the network a `RecurrentEncoder`, as a preset's `recurrent=True` does."
        )


def first_memory(networks: Tree) -> Memory:
    """The first state of each recurrent encoder, or `None` if there is none."""
    return tuple(encoder.start() for encoder in _encoders(networks)) or None


def recall(networks: T, obs: Obs, memory: Memory, key: Key | None = None) -> tuple[T, Obs, Memory]:
    """One step of the memory: networks, the observation to call them on, and the next memory."""
    if not (encoders := _encoders(networks)):
        return networks, obs, None
    if memory is None:
        raise TypeError(
            "This agent has a memory, which the call needs: that of `agent.start(key=key)` at an "
            "episode's start, and later the one that `agent.step` returns."
        )
    memory, key = conform(memory, first_memory(networks), "memory"), extra_key(key, 5)
    features, memory = zip(*(x.step(obs, state, key=key) for x, state in zip(encoders, memory)))
    return with_readers(networks), _with_features(obs, features), memory


def replay(
    networks: T, steps: Transition, memory: Memory, key: Key | None = None
) -> tuple[T, Transition]:
    """`recall` for `steps` with axes `[steps, sequences]`, from each sequence's first `memory`.

    The memory starts afresh after each end of an episode, so no gradient crosses one. A `next_obs`
    is seen with the memory that leads to it, also where the episode ends.
    """
    if not (encoders := _encoders(networks)):
        return networks, steps
    key = extra_key(key, 5)
    now, ahead = zip(*(x._replay(steps, state, key) for x, state in zip(encoders, memory)))
    obs, next_obs = _with_features(steps.obs, now), _with_features(steps.next_obs, ahead)
    return with_readers(networks), replace(steps, obs=obs, next_obs=next_obs)


def memory_after(networks: Tree, steps: Transition, memory: Memory) -> Memory:
    """The memory with which the step after `steps`, `[steps, sequences]`, begins."""
    states = [x._states(steps, first, None) for x, first in zip(_encoders(networks), memory)]
    last = jax.tree.map(lambda x: x[-1], tuple(states))
    return jax.vmap(select, (0, None, 0))(_ends(steps)[-1], first_memory(networks), last)


def as_data(steps: Transition) -> Transition:
    """`steps` without gradients, except through the features that a memory gave them."""
    is_recalled = lambda node: isinstance(node, Recalled)  # noqa: E731
    stop = lambda x: x if is_recalled(x) else jax.lax.stop_gradient(x)  # noqa: E731
    return jax.tree.map(stop, steps, is_leaf=is_recalled)


def seen_by(network: Tree, obs: Obs) -> Obs:
    """`obs` for one of an agent's networks: as it came, if that one has no memory."""
    recalled = unmask(obs)[0]
    is_plain = isinstance(recalled, Recalled) and not holds(network, _Reader)
    return remask(recalled.obs, obs) if is_plain else obs
