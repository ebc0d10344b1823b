"""Finds what `model.dtype=auto` meant for a run of format version 1, which did not record it."""

import dataclasses
import itertools
import logging
from collections.abc import Callable

import numpy as np
from etils import epath

from agent_rl.data.runs import StoredRun, episode_files
from agent_rl.learning.batch import Batch, make_batch
from agent_rl.learning.contexts import score
from agent_rl.model import DTYPES, Model, default_dtype
from agent_rl.runs.store.checkpoints import BASE, CheckpointId, Checkpoints

_EPISODES = 8
_PACK_TOKENS = 256


def infer(workdir: epath.Path, restore: Callable[[CheckpointId], Model]) -> str:
    """The type of a LoRA run's base, or else the one that reproduces an evaluation's log-probabilities."""
    checkpoints = Checkpoints(workdir)
    if (checkpoints.folder / BASE / "state.json").exists():
        return checkpoints.state(BASE)["dtypes"]["frozen"]
    run, marks = StoredRun(workdir), checkpoints.marks()
    for file in reversed(episode_files(workdir)):
        if file.split == "train" or (mark := CheckpointId(file.stage, file.step)) not in marks:
            continue
        sampled = [(t, e) for t, e in run.episodes(file) if any(turn.logprobs for turn in e.turns)]
        if sampled:
            temperature = sampled[0][0]
            episodes = itertools.islice((e for t, e in sampled if t == temperature), _EPISODES)
            return _closest(restore(mark), make_batch([list(episodes)]))
    if marks:
        logging.getLogger(__name__).warning(
            "The run %s does not say which type it computed in, and keeps no evaluation that shows it. This "
            'machine\'s %s is used. If that is wrong, add "dtype": "bfloat16" or "dtype": "float32" beside '
            '"format_version" in its config.json.',
            *(workdir, default_dtype()),
        )
    return default_dtype()


def _closest(model: Model, batch: Batch) -> str:
    def gap(dtype: str) -> float:
        typed = dataclasses.replace(model, dtype=dtype)
        scores = score(typed, batch, episodes=range(len(batch.episodes)), pack_tokens=_PACK_TOKENS)
        return np.nanmean(np.abs(scores - batch.sampler_logp))

    return min(DTYPES, key=gap)
