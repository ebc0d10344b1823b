"""Log-probabilities of a decision's options: one forward pass, and logits for their letters only."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from agent_rl.learning import packing, scoring
from agent_rl.learning.speed import meter
from agent_rl.model import Architecture, Model, Variables, capped, model_jit, output_embedding
from agent_rl.model.rounding import nearest
from agent_rl.model.sharding import look_up
from agent_rl.model.trees import tree_forward

DECISIONS_PER_TOKEN = 0.125
"""The room that a row has for decisions. Each takes several tokens of its own, unless siblings share it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """What a batch's decisions offered, with a row for each."""

    letters: Sequence[int]
    prompts: Sequence[Sequence[int]]
    """One that does not fit is empty."""
    counts: Int[np.ndarray, " decisions"]
    chosen: Int[np.ndarray, " decisions"]
    target: Float[np.ndarray, "decisions letters"]
    reference_logp: Float[np.ndarray, "decisions letters"]

    def packed(self, origins: np.ndarray) -> tuple[np.ndarray, ...]:
        """The letters for each row of a pack, and the arrays for each of its entries."""
        letters = np.tile(np.array(self.letters, np.int32), (len(origins), 1))
        return letters, *(x[origins] for x in (self.counts, self.chosen, self.target, self.reference_logp))


def segment(ids: Sequence[int], origin: int) -> packing.Segment:
    """A prompt, and a place for its answer."""
    return packing.Segment(np.array([*ids, 0], np.int32), np.array([len(ids)]), origin)


def pack_option_logprobs(
    variables: Variables,
    pack: packing.Pack,
    letters: Int[Array, "rows letters"],
    counts: Int[Array, "rows entries"],
    temperature: Array,
    arch: Architecture,
    dtype: str,
    remat: str,
) -> Float[Array, "rows entries letters"]:
    """The log-softmax over each decision's first `counts` letters, and −∞ for the others."""
    hidden = tree_forward(variables, arch, pack.tokens, pack.tree, pack.routes, dtype, remat)
    nodes = jnp.take_along_axis(pack.targets.nodes, pack.entries, axis=1)
    states = jnp.take_along_axis(hidden, nodes[..., None], axis=1)
    rows = nearest(look_up(output_embedding(variables, arch), letters), dtype)
    logits = jnp.einsum("rew,rlw->rel", states, rows, precision="highest")
    logits = capped(logits, arch.logit_cap) / temperature
    return jax.nn.log_softmax(logits, where=jnp.arange(letters.shape[1]) < counts[..., None])


@functools.partial(model_jit, static_argnames=("arch", "dtype"))
def score_pack(
    variables: Variables, inputs: tuple, temperature: Array, *, arch: Architecture, dtype: str
) -> Float[Array, "rows entries letters"]:
    pack, letters, counts = inputs
    logp = pack_option_logprobs(variables, pack, letters, counts, temperature, arch, dtype, "none")
    return jax.lax.with_sharding_constraint(logp, P())


def score(
    model: Model,
    segments: Sequence[packing.Segment],
    letters: Sequence[int],
    counts: np.ndarray,
    temperature: float,
    pack_tokens: int,
) -> np.ndarray:
    """A row for each of `counts`, with a value for each letter: NaN for a decision outside `segments`."""
    rows, results = scoring.batch_rows(model.mesh), []
    tiled = np.tile(np.array(letters, np.int32), (rows, 1))
    with jax.set_mesh(model.mesh):
        for packed in packing.pack(segments, rows, pack_tokens, DECISIONS_PER_TOKEN):
            inputs = scoring.split_rows((packed.pack, tiled, counts[packed.origins]), model.mesh)
            values = score_pack(
                model.variables, inputs, np.float32(temperature), arch=model.architecture, dtype=model.dtype
            )
            results.append((packed.origins, values))
            meter.count(model.architecture, packed.tokens, 0, slots=packed.pack.tokens.size)
    return scoring.unpack(results, (len(counts), len(letters)))
