"""What sampling one training step of Qwen3-4B with LoRA asks of an H100. It needs the extra `plan-gpu`.

Counts come from the real scheduler and engine, and from their programs compiled for the card. Times are
estimates from those counts and the rates in `estimate.py`.
"""

import argparse
import collections
import dataclasses
import json
import pathlib

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from agent_rl.config import RolloutConfig
from agent_rl.model import BATCH, abstract_variables, make_mesh, read_architecture
from agent_rl.planning.topology import describe
from agent_rl.sampling import batches, programs
from agent_rl.sampling.engine import DECODE_STEPS
from agent_rl.sampling.memory import device_bytes
from agent_rl.sampling.weights import sampling_dtype
from benchmarks.sampling import estimate, hlo
from benchmarks.sampling.play import Decode, DryEngine, Prefill, Workload

MODEL = pathlib.Path(__file__).parents[2] / "configs/models/Qwen/Qwen3-4B-Instruct-2507"
DTYPE = "bfloat16"


def compiled_costs(engine, variables, record):
    """Of the decode program that takes the most steps, and of each shape of prefill."""
    steps = collections.Counter()
    for call in record.of(Decode):
        steps[call.rows] += call.steps

    def cost(program, inputs, *more, **static):
        placed = NamedSharding(engine.mesh, P(BATCH))
        inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), inputs)
        with jax.set_mesh(engine.mesh):
            lowered = program.lower(variables, engine.cache_shape, inputs, *more, **engine.static, **static)
        return hlo.Program(lowered.compile().as_text(), device_bytes(engine.cache_shape) // 2).cost

    rows = batches.empty_rows(1, max(steps, key=steps.get), DECODE_STEPS, engine.table_entries)
    return cost(programs.decode, rows, np.int32(0), stop_ids=engine.stop_ids), {
        shape: cost(programs.prefill, batches.empty_chunk(1, *shape, engine.table_entries))
        for shape in sorted({call[:2] for call in record.of(Prefill)})
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topology", default="h100:1", help="One GPU, as `agent-rl plan` names it.")
    parser.add_argument("--lora_rank", type=int, default=32)
    parser.add_argument("--answer_delay", type=int, default=RolloutConfig.answer_delay)
    parser.add_argument("--environment_seconds", type=float, default=1.0, help="What each step of one takes.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chips, workload = describe(options.topology), Workload(seed=options.seed)
    if len(chips.devices) > 1 or not chips.chip.gpu:
        parser.error("The topology must be one GPU, such as h100:1.")

    mesh = make_mesh(1, 1, 1, chips.devices)
    arch = dataclasses.replace(read_architecture(MODEL), lora_rank=options.lora_rank)
    trained = abstract_variables(arch, DTYPE, mesh, "sampling")
    variables = jax.tree.map_with_path(
        lambda path, x: x.update(dtype=sampling_dtype(path, x, DTYPE)), trained
    )
    engine = DryEngine(arch, mesh, DTYPE, (0, 1), workload.max_tokens, workload.episodes)
    # The trainer keeps the adapter and its two moments.
    engine.size_cache(chips.capacity - device_bytes(variables) - 3 * device_bytes(trained.get("lora")))
    record = engine.play(workload, options.answer_delay)
    costs = estimate.Costs(
        chips.chip, arch, device_bytes(variables), *compiled_costs(engine, variables, record)
    )
    figures = {"Attention kernel": engine.kernel.__module__.rpartition(".")[2] if engine.kernel else "plain"}
    figures |= estimate.figures(record, costs, engine.cache_tokens, options.environment_seconds)
    for name, value in figures.items():
        print(f"{name:<62} {value:>10,}" if not isinstance(value, str) else f"{name:<62} {value:>10}")
    print(json.dumps(figures | {"jax": jax.__version__, **vars(options)}))


if __name__ == "__main__":
    main()
