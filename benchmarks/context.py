"""How does a layer's time grow with the context? python -m benchmarks.context

Two layers of one kind, with random weights, take an update on one episode. Times are CPU seconds.
"""

import json
import statistics
import tempfile
import time

import jax
import numpy as np
from etils import epath

import agent_rl
from agent_rl import runtime
from agent_rl.config import OptimizerConfig
from agent_rl.learning.state import begin
from agent_rl.losses import LossWeights, Mixture
from agent_rl.model import Model, init_params, make_mesh, read_architecture
from agent_rl.runs.optimizer import adamw

SHAPE = {
    "model_type": "qwen3_5_text",
    "vocab_size": 64,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
LENGTHS, REPEATS = (1024, 10_240), 5


def seconds(folder: epath.Path, tokens: int) -> float:
    arch, mesh = read_architecture(folder), make_mesh(1, 1, 1, jax.devices()[:1])
    model = Model(arch, {"params": init_params(arch, jax.random.key(0), mesh)}, mesh, "float32", folder)
    state, times = begin(model, adamw(OptimizerConfig())), []
    ids = np.random.default_rng(0).integers(SHAPE["vocab_size"], size=tokens + 1).tolist()
    turn = agent_rl.Turn(context=ids[:1], starts_segment=True, tokens=ids[1:])
    batch = agent_rl.make_batch([[agent_rl.Episode(agent_rl.Task(""), turns=[turn])]])
    batch, loss = batch.replace(advantage=np.ones(batch.length)), Mixture(LossWeights(policy=1.0))
    for _ in range(1 + REPEATS):
        start = time.process_time()
        state, _ = jax.block_until_ready(
            agent_rl.update(state, batch, loss, pack_tokens=tokens, optimizer_args={"learning_rate": 1e-6})
        )
        times.append(time.process_time() - start)
    return statistics.median(times[1:])


def main() -> None:
    runtime.start()
    for kind in ("linear_attention", "full_attention"):
        with tempfile.TemporaryDirectory() as name:
            folder = epath.Path(name)
            (folder / "config.json").write_text(json.dumps(SHAPE | {"layer_types": [kind] * 2}))
            short, long = (seconds(folder, tokens) for tokens in LENGTHS)
        print(f"{kind}: {short:.3f} s and {long:.3f} s, or {long / short:.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
