"""Checks a new GPU or TPU, and times prefill, decoding and the update on one of its devices.

python -m benchmarks.accelerator [--models NAME ...] [--minutes=8] [--out=FILE]

The weights are random, so nothing is downloaded. The exit status is 1 if a check or a measurement fails.
"""

import argparse
import functools
import importlib.metadata
import json
import math
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

import agent_rl
from agent_rl import presets, runtime
from agent_rl.chat import train_tokenizer
from agent_rl.config import OptimizerConfig
from agent_rl.learning import speed
from agent_rl.learning.state import begin, for_training
from agent_rl.losses import LossWeights, Mixture
from agent_rl.model import Model, abstract_variables, export, make_mesh, read_architecture
from agent_rl.planning import timing
from agent_rl.planning.chips import CHIPS
from agent_rl.runs.check import check
from agent_rl.runs.optimizer import adamw
from agent_rl.sampling import Engine, Request

DTYPE = "bfloat16"
_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
Figures = dict[str, Any]


class Size(NamedTuple):
    shape: tuple[int, ...]
    """A value for each of `_KEYS`."""
    lora_rank: int = 0
    vocabulary: int = 151_936
    row: int = 16_384
    """Tokens of an episode in the update. The sampler's contexts have half as many."""
    episodes: int = 32
    """The most that decode together."""
    reply: int = 256
    settings: dict[str, Any] = {"model_type": "qwen3", "head_dim": 128}
    """The rest of its `config.json`. What is missing takes the family's default."""


_HYBRID = {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_value_heads": 32}
FULL = {
    "Qwen3-0.6B": Size((28, 1024, 3072, 16, 8)),
    "Qwen3-4B": Size((36, 2560, 9728, 32, 8), lora_rank=32),
    "Qwen3.5-4B": Size((32, 2560, 9216, 16, 4), 32, 248_320, 8192, settings=_HYBRID),
}
SIZES = FULL | {"small": Size((2, 64, 128, 2, 1), vocabulary=1024, row=512, episodes=4, reply=8)}


def random_model(size: Size, folder: pathlib.Path) -> Model:
    """It is drawn in bfloat16, since float32 weights of the larger shape would not fit a small chip."""
    folder.mkdir(exist_ok=True)
    train_tokenizer(["Push each box onto a target."], 512, folder)
    settings = dict(zip(_KEYS, size.shape, strict=True)) | size.settings
    settings |= {
        "vocab_size": size.vocabulary,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32_768,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    arch, mesh = read_architecture(folder), make_mesh(1, 1, 1, jax.local_devices()[:1])
    seeds = iter(range(2**31))

    def draw(path: tuple, like: jax.ShapeDtypeStruct) -> jax.Array:
        def values(key: jax.Array) -> jax.Array:
            return path[-1].key.endswith("norm") + 0.02 * jax.random.normal(key, like.shape, like.dtype)

        return jax.jit(values, out_shardings=like.sharding)(jax.random.key(next(seeds)))

    variables = jax.tree.map_with_path(draw, abstract_variables(arch, DTYPE, mesh, "training"))
    return Model(arch, variables, mesh, DTYPE, epath.Path(folder))


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), jax.block_until_ready(work())
    return time.perf_counter() - start, result


def peaks() -> Figures:
    """The published rates, or for a device that `plan` does not know, those of a product and of a copy."""
    kind = jax.local_devices()[0].device_kind
    if chip := next((chip for chip in CHIPS.values() if chip.kind == kind), None):
        return {"source": "published", "flops": chip.flops, "bandwidth": chip.bandwidth}
    on_cpu = jax.default_backend() == "cpu"
    square = jnp.ones((1024 if on_cpu else 8192,) * 2, DTYPE)
    long = jnp.ones(2**25 if on_cpu else 2**28, jnp.float32)
    product, copy = (
        min(timed(functools.partial(jax.jit(function), x))[0] for _ in range(5))
        for function, x in ((lambda x: x @ x, square), (jnp.negative, long))
    )
    return {
        "source": "measured",
        "flops": 2 * len(square) ** 3 / product,
        "bandwidth": 2 * long.nbytes / copy,
    }


def checking(size: Size, folder: pathlib.Path) -> Iterator[tuple[str, Figures]]:
    """`agent-rl train --check`, on all devices."""
    export(random_model(size, folder), folder / "model")
    settings = {"model.name": folder / "model", "model.dtype": DTYPE, "method": "grpo", "mesh.tensor": 1}
    settings |= {"rollout.max_tokens": max(size.row, 2048), "rollout.max_reply_tokens": min(size.reply, 64)}
    settings |= {"optimizer.pack_tokens": size.row, "rollout.concurrency": 4}
    settings |= {"model.lora_rank": size.lora_rank}
    verdicts = []
    check(
        presets.resolve("sokoban_qwen3_4b", [f"{k}={v}" for k, v in settings.items()]), None, verdicts.append
    )
    for verdict in verdicts:
        word = {True: "PASS", False: "FAIL", None: "SKIP"}[verdict.passed]
        yield f"check: {verdict.name}", {"verdict": word, "detail": verdict.detail}


def sampling(size: Size, folder: pathlib.Path) -> Iterator[tuple[str, Figures]]:
    """The contexts share nothing. A first pass compiles, and the second is timed."""
    model, context = random_model(size, folder), size.row // 2
    arch, longest = model.architecture, context + size.reply
    engine = Engine(arch, model.mesh, DTYPE, [size.vocabulary - 1], longest, size.episodes + 1)

    def replies(contexts: np.ndarray, tokens: int) -> list[int]:
        requests = [Request(at, ids.tolist(), tokens, 1.0, at, group=at) for at, ids in enumerate(contexts)]
        futures = [engine.submit(request) for request in requests]
        while not all(future.done() for future in futures):
            engine.advance()
        return [len(future.result().ids) for future in futures]

    for _ in range(2):
        with engine.using(model.variables):
            count = max(1, min(size.episodes, engine.cache_tokens // longest - 1))
            contexts = np.random.default_rng(0).integers(size.vocabulary, size=(count, context))
            prefill, _ = timed(functools.partial(replies, contexts, 1))
            decode, lengths = timed(functools.partial(replies, contexts, size.reply))
    flops = timing.forward_flops(arch, context) - speed.flops(arch, 0, context - 1)
    yield "prefill", {"tokens": count * context, "seconds": prefill, "flops": count * flops}
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(model.variables))
    cached = functools.partial(timing.context_bytes, arch, itemsize=2)
    read = max(lengths) * weights + sum(cached(context - 1 + n) - cached(context - 1) for n in lengths)
    yield "decoding", {"tokens": sum(lengths), "seconds": decode, "bytes": read, "episodes": count}


def updating(size: Size, folder: pathlib.Path) -> Iterator[tuple[str, Figures]]:
    """One step on four episodes that fill a row each. Work that is done a second time does not count."""
    model = for_training(random_model(size, folder), size.lora_rank, 32.0, 0)
    state, arch, episodes = begin(model, adamw(OptimizerConfig())), model.architecture, []
    for ids in np.random.default_rng(0).integers(size.vocabulary, size=(4, size.row + 1)).tolist():
        turn = agent_rl.Turn(context=ids[:1], starts_segment=True, tokens=ids[1:])
        episodes.append(agent_rl.Episode(agent_rl.Task(""), turns=[turn]))
    batch = agent_rl.make_batch([episodes])
    batch = batch.replace(advantage=np.ones(batch.length))
    options = {"pack_tokens": size.row, "optimizer_args": {"learning_rate": 1e-6}}
    for _ in range(2):
        step = functools.partial(agent_rl.update, state, batch, Mixture(LossWeights(policy=1.0)), **options)
        seconds, (state, metrics) = timed(step)
    if not (math.isfinite(metrics["loss"]) and metrics["grad_norm"] > 0):
        raise agent_rl.UsageError(f"The update gave {metrics}.")
    flops = 3 * timing.forward_flops(arch, size.row)
    if size.lora_rank:  # Frozen matrices have no gradient.
        flops -= speed.flops(arch, size.row, size.row)
    name = "update with LoRA" if size.lora_rank else "update"
    yield name, {"tokens": batch.length, "seconds": seconds, "flops": len(episodes) * flops}


def with_rates(figures: Figures, peak: Figures) -> Figures:
    if "seconds" not in figures:
        return figures
    amount, limit = ("bytes", "bandwidth") if "bytes" in figures else ("flops", "flops")
    share = figures[amount] / figures["seconds"] / peak[limit]
    return figures | {"tokens_per_second": figures["tokens"] / figures["seconds"], f"share_of_{limit}": share}


def in_words(figures: Figures) -> str:
    if "verdict" in figures:
        return f"{figures['verdict']}  {figures['detail']}"
    limit, words = ("bandwidth", "the bandwidth") if "bytes" in figures else ("flops", "peak FLOPs")
    return f"{figures['tokens_per_second']:,.0f} tokens/s, {figures[f'share_of_{limit}']:.0%} of {words}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=SIZES, default=FULL, help="the first is checked; a CPU can run small"
    )
    parser.add_argument("--minutes", type=float, default=8, help="after which it begins no further part")
    parser.add_argument("--out", type=pathlib.Path, default="build/bench/accelerator.json")
    flags, start = parser.parse_args(), time.monotonic()
    runtime.start()
    if jax.default_backend() == "cpu" and flags.models != ["small"]:
        parser.error("JAX finds no GPU or TPU. Install the cuda, cuda13 or tpu extra, or give --models small")
    if jax.process_count() > 1:
        parser.error("it runs on one host. Unset AGENT_RL_COORDINATOR")
    sizes, results = {name: SIZES[name] for name in flags.models}, {}
    report = {"device": jax.local_devices()[0].device_kind, "devices": jax.device_count(), "peak": peaks()}
    report["versions"] = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
    print(f"{report['device']}, against its {report['peak']['source']} peak rates", flush=True)
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    parts = [
        (next(iter(sizes)), checking),
        *((name, part) for name in sizes for part in (sampling, updating)),
    ]
    for model, part in parts:
        try:
            if time.monotonic() - start > 60 * flags.minutes:
                found = [(part.__name__, {"verdict": "SKIP", "detail": "out of time; raise --minutes"})]
            else:
                with tempfile.TemporaryDirectory() as folder:
                    found = list(part(sizes[model], pathlib.Path(folder)))
        except (jax.errors.JaxRuntimeError, agent_rl.UsageError) as error:  # Most often a lack of memory.
            found = [(part.__name__, {"verdict": "FAIL", "detail": " ".join(str(error).split())[:600]})]
        for name, figures in found:
            results[f"{model} {name}"] = figures = with_rates(figures, report["peak"])
            print(f"{model + ' ' + name:<46}{in_words(figures)}", flush=True)
        report |= {"results": results, "seconds": time.monotonic() - start}
        flags.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"It took {report['seconds']:.0f} s, and the figures are in {flags.out}.")
    return any(figures.get("verdict") == "FAIL" for figures in results.values())


if __name__ == "__main__":
    sys.exit(main())
