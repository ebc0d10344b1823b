"""Trains a small model of each kind from random weights on Sokoban, and prints what each reaches.

python -m benchmarks.families OUT [KIND ...]
"""

import json
import sys
import time

import jax
from etils import epath

import agent_rl
from agent_rl.model import Model, export, init_params, make_mesh, read_architecture

KINDS = {
    "dense": {"model_type": "qwen3"},
    "hybrid": {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "partial_rotary_factor": 1.0}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 32},
    "mixture": {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 96, "norm_topk_prob": True},
}


def main(out: epath.Path, kinds: list[str]) -> None:
    config = agent_rl.load_config("sokoban_tiny")
    config.update(method="grpo", steps=16)
    config.optimizer.learning_rate = 4e-4
    config.model.dtype, config.sft.skill_share, config.eval.max_validation_tasks = "float32", 0.0, 0
    described = out / "vocabulary/model"
    if not described.exists():
        short = agent_rl.load_config("sokoban_tiny")
        short.steps = short.warm_start.steps = short.eval.max_validation_tasks = short.eval.max_test_tasks = 0
        agent_rl.train(short, described.parent)
        (out / "shape.json").write_text((described / "config.json").read_text())
    for kind in kinds:
        settings = json.loads((out / "shape.json").read_text()) | KINDS[kind] | {"head_dim": 16}
        (described / "config.json").write_text(json.dumps(settings))
        arch, mesh = read_architecture(described), make_mesh(-1, 1, 1)
        params = init_params(arch, jax.random.key(0), mesh)
        export(Model(arch, {"params": params}, mesh, "float32", described), out / f"{kind}-random")
        config.model.name, start = str(out / f"{kind}-random"), time.process_time()
        agent_rl.train(config, out / kind)
        print(f"{kind}: {time.process_time() - start:.0f} s of CPU")


if __name__ == "__main__":
    main(epath.Path(sys.argv[1]), sys.argv[2:] or list(KINDS))
