"""Small random models, and batches of episodes that share prefixes as siblings do."""

import jax
import numpy as np

from agent_rl import Episode, Task, Turn
from agent_rl.model import NO_WINDOW, Architecture, Model, init_params, make_mesh

ARCH = Architecture(
    vocab_size=48, width=16, mlp_width=24, layers=2, heads=4, kv_heads=2, head_dim=4, context=512,
    windows=(NO_WINDOW, 20),
)  # fmt: skip


def mesh_of(data=1, fsdp=1, tensor=1):
    return make_mesh(data, fsdp, tensor, jax.devices()[: data * fsdp * tensor])


def random_model(mesh=None, seed=0, arch=ARCH, dtype="float32"):
    mesh = mesh or mesh_of()
    return Model(arch, {"params": init_params(arch, jax.random.key(seed), mesh)}, mesh, dtype, None)


def random_episodes(seed, groups=2, siblings=4, prompt=70, turns=4):
    """Ragged episodes. Some siblings are identical, some fork within a reply, and some start segments."""
    rng = np.random.default_rng(seed)

    def ids(most, vocabulary=ARCH.vocab_size):
        return rng.integers(vocabulary, size=rng.integers(1, most + 1)).tolist()

    episodes, shared = [], ids(10)
    for group in range(groups):
        opening = shared + ids(prompt)
        for sibling in range(siblings):
            played = [Turn(context=opening, starts_segment=True, tokens=ids(5, 2))]
            for _ in range(rng.integers(turns)):
                restart = rng.random() < 0.2
                played.append(Turn(context=opening * restart + ids(9), starts_segment=restart, tokens=ids(9)))
            episodes.append(
                Episode(Task(str(group)), sibling, turns=episodes[-1].turns if sibling == 2 else played)
            )
    return episodes


def plain_rows(episodes, length=192):
    """One padded row for each turn, holding all that it saw, and the mask of its own action's targets."""
    rows, masks = [], []
    for episode in episodes:
        seen = []
        for turn in episode.turns:
            seen = ([] if turn.starts_segment else seen) + turn.context + turn.tokens
            rows.append(seen + [0] * (length - len(seen)))
            masks.append([len(seen) - len(turn.tokens) <= index < len(seen) for index in range(1, length)])
    return np.array(rows), np.array(masks)
