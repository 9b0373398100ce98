"""One update from replay: sample, learn, and refresh the priorities."""

import equinox as eqx

from ..backend._data_axis import replicate, spread
from ..backend._random import split
from ..buffers._base import AbstractBuffer
from ..core._data import Batch
from ..support._tree import select
from ..support._types import Flag, Key, Tree, UpdateReport
from ._dataset import Dataset, ReplayAgent
from ._run import scalar_fields


@eqx.filter_jit  # So that finding the names of the metrics costs no second trace.
def update(agent: ReplayAgent, buffer: Tree, size: int, due: Flag | bool, key: Key) -> Tree:
    """One update if it is `due`: the new agent and buffer, and the metrics."""

    def sample(learner: ReplayAgent, buffer: AbstractBuffer | Dataset, key: Key) -> Batch:
        if isinstance(buffer, Dataset):
            return spread(buffer.sample_for(learner, size, key))
        return spread(buffer.sample(size, key=key, window=learner.window))

    def refresh(
        _: ReplayAgent, buffer: AbstractBuffer | Dataset, batch: Batch, report: UpdateReport
    ) -> Tree:
        ids, priorities = replicate((batch.ids, report.priorities))
        return buffer.update_priorities(ids, priorities, where=due)

    sample_key, update_key = split(key)
    batch = agent.map_learners(sample, buffer, key=sample_key)
    updated, report = agent.update(batch, key=update_key)
    buffer = agent.map_learners(refresh, buffer, batch, report)
    return select(due, updated, agent), buffer, scalar_fields(report, agent)
