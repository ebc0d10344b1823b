"""Skill-SD on Sokoban with Qwen3-4B, for a TPU slice or GPUs. It has run only with random weights.

"Published" values are from arXiv 2604.10674. "Published for ALFWorld" ones are from its released recipe for
that benchmark; what it used for this one is not known. "Ours" are our choices, as is every key not set here.
"""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.default_config()
    config.method = "skill_sd"  # Published.
    config.steps = 150  # Published for ALFWorld.
    config.model.name = "Qwen/Qwen3-4B-Instruct-2507"  # Published.
    config.model.dtype = "bfloat16"  # Ours.
    config.mesh.tensor = 4  # Ours: the chips of a TPU host.

    config.env.name = "sokoban"
    config.env.kwargs.update(size=6, boxes=2)  # Published. The levels themselves are ours.
    config.env.kwargs.update(train_levels=96, test_levels=64)  # Published.
    config.env.kwargs.validation_levels = 32  # Ours.

    config.rollout.update(tasks=16, group_size=8)  # Published for ALFWorld.
    config.rollout.max_turns = 40  # Published.
    config.rollout.history_turns = 2  # Published for ALFWorld. The skill then precedes each turn's prompt.
    config.rollout.capped = "keep"  # Published: the reward is completion.
    config.rollout.update(max_tokens=16384, max_reply_tokens=512, concurrency=128)  # Ours.

    config.optimizer.learning_rate = 1e-6  # Published for ALFWorld.
    # The ALFWorld recipe has these five. The values are the usual ones of verl-agent, on which it is built.
    # Its penalty of 0.1 stands beside a reward of 10.
    config.optimizer.weight_decay = 0.01
    config.grpo.update(clip_high=0.2, dual_clip=3.0, entropy=0.001, invalid_penalty=0.01)
    config.optimizer.minibatches = 16  # Ours: about the 256 turns each that are published for ALFWorld.
    config.optimizer.pack_tokens = 16384  # Ours.
    config.teacher.update(weight=0.001, term="reverse_kl", sync_every=1)  # Published.
    config.teacher.update(max_hint_tokens=512, probe_every=10)  # Ours.

    config.skills.per = "task"  # Published.
    config.skills.update(per_group=8, pick="episode")  # Published for ALFWorld.
    config.skills.writer = "local"  # A frozen language model is published. That it is the base model is ours.
    config.eval.update(every=10, max_validation_tasks=32)  # Ours.
    config.eval.max_test_tasks = 64  # Published.
    return config
