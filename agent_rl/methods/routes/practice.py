"""Supervised turns that teach a model to follow a route, so that it can be the teacher of `route_sd`."""

from collections.abc import Callable, Sequence

import numpy as np

from agent_rl import Episode, Turn
from agent_rl.methods.routes.memory import histories, moves, worded


def route_practice(
    episodes: Sequence[Episode],
    share: float,
    random: np.random.Generator,
    noted: Callable[[list[int], str], list[int]],
) -> list[Episode]:
    """A `share` of the turns, each shown a route and taught that route's first move.

    A route is the rest of an episode from any turn. They are dealt out at random, because a turn that is
    shown its own route can be predicted without reading it. `noted` adds text to a context's latest message.
    """
    routes = [way[at:] for way in map(moves, episodes) for at in range(len(way)) if way[at]["tokens"]]
    practice = []
    for episode in episodes if routes else ():
        for history in histories(episode):
            if random.random() < share:
                route = routes[random.integers(len(routes))]
                context = noted(history, worded(route))
                turn = Turn(context=context, starts_segment=True, tokens=route[0]["tokens"])
                practice.append(Episode(episode.task, turns=[turn]))
    return practice
