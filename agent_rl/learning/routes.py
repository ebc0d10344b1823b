"""The experts that the sampler chose, so that the trainer can use the same ones.

Two programs round differently, and where a router nearly ties they would send a token to different experts.
"""

import base64
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from agent_rl.episode import Episode, Turn
from agent_rl.learning.packing import Segment
from agent_rl.model import Architecture, Model


def replayed(segments: Sequence[Segment], episodes: Sequence[Episode], model: Model) -> list[Segment]:
    """`segments`, with routes for those that `episodes` hold just as they are.

    The student replays what it sampled at any version. A snapshot replays only what its own version did.
    """
    own = (e for e in episodes if e.weights_version is not None)
    own = (e for e in own if model.changing or e.weights_version == model.version)
    known = {
        ids.tobytes(): routes for episode in own for ids, routes in _sampled(episode, model.architecture)
    }
    return [
        dataclasses.replace(one, routes=known.get(one.ids.tobytes())) if known else one for one in segments
    ]


def load(episodes: Sequence[Episode], arch: Architecture) -> dict[str, float]:
    """How evenly the episodes' tokens fell to the experts, on average over the layers."""
    if not (experts := arch.experts):
        return {}
    counts = np.zeros((arch.routed_layers, experts.count), int)
    for routes in (routes for episode in episodes for _, routes in _sampled(episode, arch)):
        for layer, row in enumerate(counts):
            row += np.bincount(routes[:, layer].ravel(), minlength=experts.count)
    if not counts.any():
        return {}
    return {
        "experts/busiest": float(np.mean(counts.max(axis=1) / counts.mean(axis=1))),
        "experts/idle": float(np.mean(counts == 0)),
    }


def _sampled(episode: Episode, arch: Architecture) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each segment's ids, and the routes `[ids - 1, layers, active]` if it has them all."""
    if not (experts := arch.experts):
        return
    segments: list[list[Turn]] = []
    for turn in episode.turns:
        segments += [[]] if turn.starts_segment or not segments else []
        segments[-1].append(turn)
    for turns in segments:
        ids = np.array([token for turn in turns for token in turn.context + turn.tokens], np.int32)
        routes = np.frombuffer(b"".join(base64.b64decode(turn.routes) for turn in turns), experts.index_type)
        if routes.size and routes.size == (len(ids) - 1) * arch.routed_layers * experts.active:
            yield ids, routes.reshape(-1, arch.routed_layers, experts.active)
