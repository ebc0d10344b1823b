"""The decoder over a tree of tokens."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from agent_rl.model.architecture import Architecture
from agent_rl.model.attention import Tree, tree_attention
from agent_rl.model.decoder import forward
from agent_rl.model.recurrence import tree_recurrence
from agent_rl.model.weights import Variables


def tree_forward(
    variables: Variables,
    arch: Architecture,
    tokens: Int[Array, "rows tokens"],
    tree: Tree,
    routes: Int[Array, "rows tokens layers active"] | None,
    dtype: str,
    remat: str,
) -> Float[Array, "rows tokens width"]:
    """Each token's hidden state given its ancestors. `routes` other than -1 replace the router's choice."""

    def replay(chosen: Array, layer: Array, cache: None) -> tuple[Array, None]:
        return chosen if routes is None else jnp.where(
            routes[:, :, layer] < 0, chosen, routes[:, :, layer]
        ), cache

    attend, recur = tree_attention(tree), tree_recurrence(tree, arch)
    return forward(
        variables, arch, tokens, tree.positions, attend, dtype=dtype, remat=remat, recur=recur, route=replay
    )[0]
