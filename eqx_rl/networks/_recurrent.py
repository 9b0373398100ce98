"""An encoder with a memory."""

from typing import NoReturn, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..backend._data_axis import spread
from ..backend._random import split
from ..core._calls import map_batch
from ..core._data import Transition, flatten_steps, unmask
from ..core._spaces import Space, zeros
from ..support._arguments import as_count
from ..support._types import CellState, Count, Initializer, Key, Network, Obs
from ._cell_scans import replay_cell
from ._cells import check_cell, first_state, is_cell_maker, make_cell, next_state
from ._conv import init_after
from ._encoder import Encoder, encode
from ._gated_cells import output_of
from ._mlp import Linear
from ._parts import output_size
from ._roles import Cell, EncoderFunction

_USUAL_SIZE = 64


@final
class RecurrentEncoder(eqx.Module):
    """An encoder with a memory of the episode so far. Give it to a network as `encoder=`.

    An observation goes through `encoder`, one layer with ReLU, and `cell`, whose output is the
    result. `PPO`, `PQN`, `DQN`, `CategoricalDQN`, `QuantileDQN`, `SAC`, `TD3` and `XQC` carry the
    cell's state as their memory, and learn through time.

    Args:
        observation_space: Any space.
        cell: `eqx.nn.GRUCell`, `eqx.nn.LSTMCell`, `MinGRUCell`, `AttentionCell` or a class like
            them; or a cell that you have built, of any sizes.
        encoder: Your own module from an observation to a vector. By default, an `Encoder`.
        size: With a class, the cell's `input_size` and `hidden_size`; by default 64.
        weight_init: As for `QNetwork`, for the layers before the cell.
        key: For the initial weights.

    Example:
        ```python
        spaces = env.observation_space, env.action_space
        memory = rl.RecurrentEncoder(spaces[0], eqx.nn.LSTMCell, key=key)
        agent = rl.PQN(rl.QNetwork(*spaces, encoder=memory, hidden=(64,), key=key))
        ```
    """

    encoder: Network
    linear: Linear
    cell: Network

    def __init__(
        self,
        observation_space: Space,
        cell: Cell = eqx.nn.GRUCell,
        *,
        encoder: EncoderFunction | None = None,
        size: Count | None = None,
        weight_init: Initializer | None = None,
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
            self.encoder = Encoder(observation_space, weight_init=weight_init, key=encoder_key)
            features = self.encoder.size
        else:
            obs = zeros(unmask(observation_space)[0])
            self.encoder = encoder
            features = output_size(encoder, "encoder", obs, "one observation")
        weight_init = init_after(self.encoder, weight_init)
        self.linear = Linear(
            features, self.cell.input_size, weight_init=weight_init, key=linear_key
        )

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self.cell.hidden_size

    def start(self) -> CellState:
        """The cell's state at the start of an episode."""
        return first_state(self.cell)

    def step(
        self, obs: Obs, state: CellState, *, key: Key | None = None
    ) -> tuple[Float[Array, " size"], CellState]:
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

    def _replay(
        self, steps: Transition, first: CellState, key: Key | None
    ) -> tuple[Array, Array, CellState]:
        """The features of each `obs` and `next_obs`, `[steps, sequences]`, and the last state."""
        ends = jnp.logical_or(steps.terminated, steps.truncated)
        inputs = self._cell_inputs(steps.obs, key).reshape(*ends.shape, -1)
        next_inputs = self._cell_inputs(steps.next_obs, key).reshape(*ends.shape, -1)
        return replay_cell(self.cell, inputs, next_inputs, first, ends)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> NoReturn:
        raise TypeError(
            "A `RecurrentEncoder` needs its memory, so a plain call is not enough. Make it the "
            "`encoder` of a network of PPO, PQN, DQN, CategoricalDQN, QuantileDQN, SAC, TD3 or "
            "XQC, and act with the agent's `start` and `step`. It cannot go inside another one: "
            "stack cells instead."
        )
