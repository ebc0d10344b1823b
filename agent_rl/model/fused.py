"""Attention over the tree of `attention.py` in an accelerator's own kernel.

Both kernels take the tree as a mask, which is made for a band of queries at a time and serves all heads.
So they share what the plain path shares, and a window is only one more term of the mask. A row with one
episode needs no mask on a GPU.
"""

import contextlib
import functools
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn_rules
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from agent_rl.model import device_kind

Heads = Float[Array, "tokens heads dim"]
Kernel = Callable[[Heads, Heads, Heads, Array, Array, Array], Heads]
"""From one device's q, k and v, its row's `positions` and `ends`, and the layer's window."""

_SPLASH_BLOCKS = (512, 256, 128)
_SPLASH_MASK_ENTRIES = 2**26
"""The most that a band's mask may have. The kernel reads each as four bytes."""
_CUDNN_BANDS, _CUDNN_SMALLEST_BAND = 8, 1024


def choose(mesh: AbstractMesh, dtype: DTypeLike, tokens: int, head_dim: int) -> Kernel | None:
    """The kernel for the devices of `mesh`, or None where the plain path must serve."""
    kind = device_kind(mesh)
    if dtype != jnp.bfloat16:  # The kernels would round float32 operands.
        return None
    if kind.startswith("TPU") and tokens % _SPLASH_BLOCKS[-1] == 0 and head_dim in (64, 128, 256):
        return splash
    if kind.startswith("NVIDIA") and head_dim % 8 == 0 and head_dim <= _widest_cudnn_head():
        return cudnn
    return None


def gpu_generation() -> int:
    return int(float(jax.local_devices()[0].compute_capability))


def _widest_cudnn_head() -> int:
    return 256 if gpu_generation() == 9 else 128 if gpu_generation() >= 8 else 0


def _visible(
    queries: Int[Array, " queries"], keys: Int[Array, " keys"], positions: Array, ends: Array, window: Array
) -> Bool[Array, "queries keys"]:
    """Which of these tokens of the row each query sees."""
    query = queries[:, None]
    near = positions[query] - positions[keys] < window
    return (keys <= query) & (query < ends[keys]) & near


def splash(
    q: Heads, k: Heads, v: Heads, positions: Array, ends: Array, window: Array, interpret: bool = False
) -> Heads:
    """The TPU's kernel. It skips each block of keys that a block of queries does not see."""
    from jax.experimental.pallas.ops.tpu import splash_attention  # Slow to import, and CPUs do not need it.

    tokens, heads, dim = q.shape
    block = next(size for size in _SPLASH_BLOCKS if tokens % size == 0)
    most = max(block, min(tokens, _SPLASH_MASK_ENTRIES // tokens))
    band = max(size for size in range(block, most + 1, block) if tokens % size == 0)
    # Float32 outside the bands, so that their gradients are summed in it.
    keys, values = (x.swapaxes(0, 1).astype(jnp.float32) for x in (k, v))

    # The backward pass makes each band's mask again, where it would otherwise keep tokens × tokens of them.
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("attended"))
    def attend(part: tuple[Array, Array]) -> Array:
        queries, indices = part
        kernel = splash_attention.make_splash_mha_single_device(
            _visible(indices, jnp.arange(tokens), positions, ends, window)[None],
            block_sizes=splash_attention.BlockSizes(*[block] * 8),  # type: ignore
            residual_checkpoint_name="attended",
            interpret=interpret,
        )
        # JAX traces this flag and then branches on it, though it only names a scope.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(queries, keys.astype(q.dtype), values.astype(q.dtype))

    bands = q.reshape(-1, band, heads, dim).swapaxes(1, 2)
    return jax.lax.map(attend, (bands, jnp.arange(tokens).reshape(-1, band))).swapaxes(1, 2).reshape(q.shape)


def cudnn(
    q: Heads, k: Heads, v: Heads, positions: Array, ends: Array, window: Array, interpret: bool = False
) -> Heads:
    """The GPU's kernel, or with `interpret` XLA's version of it."""
    tokens = len(q)
    attention = functools.partial(
        jax.nn.dot_product_attention, scale=1.0, implementation="xla" if interpret else "cudnn"
    )
    alone = positions == 0  # Padding too sees only itself.

    def causal(q: Heads, k: Heads, v: Heads) -> Heads:
        own = jnp.repeat(v, q.shape[1] // v.shape[1], axis=1)
        return jnp.where(alone[:, None, None], own, attention(q, k, v, is_causal=True))

    def banded(q: Heads, k: Heads, v: Heads) -> Heads:
        size = _CUDNN_SMALLEST_BAND * -(-tokens // (_CUDNN_BANDS * _CUDNN_SMALLEST_BAND))
        wide = k.astype(jnp.float32), v.astype(jnp.float32)

        def band(start: int, stop: int) -> Heads:
            """The keys that any of its queries sees go first, and the kernel stops after them."""
            queries, keys = jnp.arange(start, stop), jnp.arange(stop)
            seen = _visible(queries, keys, positions, ends, window).any(axis=0)
            order = jnp.argsort(~seen)
            # The others get places past the end, which drops whatever is left in their gradients.
            places = jnp.where(seen[order], order, tokens + order)
            read = (x.at[places].get(mode="fill", fill_value=0, unique_indices=True) for x in wide)
            return attention(
                q[start:stop],
                *(x.astype(q.dtype) for x in read),
                mask=_visible(queries, order, positions, ends, window),
                key_value_seq_lengths=seen.sum(dtype=jnp.int32)[None],
            )

        with _constant_masks():
            return jnp.concatenate([band(at, min(at + size, tokens)) for at in range(0, tokens, size)])

    one_path = jnp.all(alone | (positions == jnp.arange(tokens))) & (positions.max() < window)
    return jax.lax.cond(one_path, causal, banded, q, k, v)


def _constant_masks() -> contextlib.AbstractContextManager:
    """Up to jax 0.11.0, cuDNN would also compute a mask's gradient, which is as large as the mask."""
    if not hasattr(cudnn_rules, "should_export_dbias"):
        return contextlib.nullcontext()
    return mock.patch.object(cudnn_rules, "should_export_dbias", lambda *_: False)
