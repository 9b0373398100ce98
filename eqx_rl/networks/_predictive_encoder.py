"""Codes of states and actions, from which the next step can be read off linearly."""

from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..backend._kernels import activate
from ..backend._random import split
from ..core._spaces import Box, Space
from ..support._arguments import as_count
from ..support._types import (
    Activation,
    ComputeDtype,
    Count,
    Counts,
    Initializer,
    Key,
    Obs,
)
from ._action_vectors import ActionVectors
from ._mlp import MLP, Linear
from ._network import AbstractNetwork
from ._roles import BodyFunction, EncoderFunction


@final
class PredictedStep(NamedTuple):
    """What a `PredictiveEncoder` expects of one step.

    Attributes:
        code: The code of the next state.
        reward_logits: For `symlog_loss` and `from_symlog_logits`.
        termination_logit: The log-odds that the episode terminates.
    """

    code: Float[Array, "*steps code"]
    reward_logits: Float[Array, "*steps atoms"]
    termination_logit: Float[Array, "*steps"]


@final
class PredictiveEncoder(AbstractNetwork):
    """The encoder of MR.Q (Fujimoto et al., 2025). Its call gives the code of an observation.

    `with_action` joins that code and an action into a second code, and one linear map, `predict`,
    reads the next step from that. So the second code has to hold all that is not linear in the
    task, which makes values easy to learn from it.

    Args:
        observation_space: Any space.
        action_space: Any space whose boxes are bounded.
        code_size: The length of both codes.
        encoder: As for `QNetwork`.
        body: Your own module from the encoder's vector to another, before the hidden layers.
        hidden: The widths of the hidden layers before each code, which have layer norms.
        num_atoms: The number of the reward's logits.
        activation: Applied after each hidden layer, and to the state's code.
        conv_norm: As for `QNetwork`, and so are `weight_init` and `compute_dtype`.
        key: For the initial weights.

    Attributes:
        actions: The `ActionVectors` of the action space.
    """

    actions: ActionVectors
    action_layer: Linear
    action_mlp: MLP
    code_head: Linear
    reward_head: Linear
    termination_head: Linear
    code_size: int = eqx.field(static=True)

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        code_size: Count = 96,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts = (96, 96),
        num_atoms: Count = 65,
        activation: Activation = jax.nn.elu,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        self.code_size = size = as_count(code_size, "code_size", minimum=2)
        self.actions = ActionVectors(action_space)
        state_key, action_key, joint_key, *head_keys = split(key, 6)
        layers = {
            "activation": activation,
            "layer_norm": True,
            "weight_init": weight_init,
            "compute_dtype": compute_dtype,
        }
        self._build(
            observation_space,
            size,
            encoder,
            body,
            hidden,
            state_key,
            usual_hidden=hidden,
            conv_norm=conv_norm,
            **layers,
        )
        self._note_starts(action_space)
        action_size = size // 2
        self.action_layer = Linear(
            self.actions.size, action_size, weight_init=weight_init, key=action_key
        )
        self.action_mlp = MLP(size + action_size, size, hidden=hidden, **layers, key=joint_key)
        atoms = as_count(num_atoms, "num_atoms", minimum=2)
        self.code_head = Linear(size, size, weight_init=weight_init, key=head_keys[0])
        self.reward_head = Linear(size, atoms, weight_init=weight_init, key=head_keys[1])
        self.termination_head = Linear(size, 1, weight_init=weight_init, key=head_keys[2])

    @property
    def code_space(self) -> Box:
        """The space of either code, to build an actor and critics on."""
        return Box(-jnp.inf, jnp.inf, (self.code_size,))

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Float[Array, " code"]:
        # With a gain of its own, this norm could shrink the code until it is trivial to predict.
        outputs = self._outputs(obs, key)
        centred = outputs - outputs.mean()
        normalized = centred * jax.lax.rsqrt(jnp.mean(centred**2) + 1e-5)
        return activate(self.mlp.activation, normalized)

    def with_action(
        self, code: Float[Array, " code"], vector: Float[Array, " size"]
    ) -> Float[Array, " code"]:
        """The code of a state and an action, which is given as `actions.encode(action)`."""
        features = activate(self.mlp.activation, self.action_layer(vector))
        return self.action_mlp(jnp.concatenate([code, features]))

    def predict(self, joint_code: Float[Array, " code"]) -> PredictedStep:
        """The step that follows, from the result of `with_action`."""
        return PredictedStep(
            code=self.code_head(joint_code),
            reward_logits=self.reward_head(joint_code),
            termination_logit=self.termination_head(joint_code)[0],
        )

    def unroll(
        self, code: Float[Array, " code"], vectors: Float[Array, "steps size"]
    ) -> PredictedStep:
        """The steps along a sequence of actions, each predicted from the one before."""
        steps = []
        for vector in vectors:  # Written out, so that the weights' gradients need no loop.
            steps.append(self.predict(self.with_action(code, vector)))
            code = steps[-1].code
        return jax.tree.map(lambda *parts: jnp.stack(parts), *steps)
