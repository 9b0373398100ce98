"""One update from replay: sample, learn, and refresh the priorities."""

import equinox as eqx
from jaxtyping import Array

from ..agents._base import AbstractAgent
from ..backend._data_axis import replicate, spread
from ..backend._random import split
from ..buffers._base import AbstractBuffer
from ..core._data import Batch
from ..core._info import named_values
from ..support._tree import replace, select
from ..support._types import Flag, Key, Tree
from ..teams._teams import Teams, by_team, unzip
from ._dataset import Dataset
from ._run import scalar_fields


def for_each(agent: AbstractAgent, f: Tree) -> Tree:
    """`f` for a lone agent's buffer, or mapped over the stacked buffers of a team."""
    return eqx.filter_vmap(f) if agent._learners_shape else f


@eqx.filter_jit  # So that finding the names of the metrics costs no second trace.
def update(agent: Tree, buffer: Tree, size: int, due: Flag | bool, key: Key) -> Tree:
    """One update if it is `due`: the new agent and buffer, and the metrics."""
    if isinstance(agent, Teams):
        keys = agent._keys(key)
        results = by_team(lambda x, own, key: update(x, own, size, due, key), agent, buffer, keys)
        teams, buffer, metrics = unzip(results)
        return replace(agent, teams=teams), buffer, dict(named_values(metrics))

    def sample(buffer: AbstractBuffer | Dataset, key: Key) -> Batch:
        if isinstance(buffer, Dataset):
            return spread(buffer.sample_for(agent, size, split(key)[0]))
        return spread(buffer.sample(size, key=split(key)[0], window=agent.window))

    def refresh(buffer: AbstractBuffer | Dataset, ids: Tree, priorities: Array) -> Tree:
        return buffer.update_priorities(*replicate((ids, priorities)), where=due)

    team = agent._learners_shape
    batch = for_each(agent, sample)(buffer, split(key, team) if team else key)
    updated, info = agent.update(batch, key=key if team else split(key)[1])
    buffer = for_each(agent, refresh)(buffer, batch.ids, info.priorities)
    return select(due, updated, agent), buffer, scalar_fields(info, agent)
