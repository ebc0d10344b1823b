"""SmolLM2-135M-Instruct on the order desk: a short warm start, then GRPO. It is sized for a CPU."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.default_config()
    config.method = "grpo"  # The keys for skills below serve `method=skill_sd`.
    config.steps = 16
    config.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", remat="products")
    config.env.name = "desk"
    config.rollout.update(tasks=8, group_size=8, max_turns=6, max_tokens=320, max_reply_tokens=20)
    config.warm_start.update(steps=10, learning_rate=5e-5)
    # Like a stronger model's runs, these never show what to do after an error. GRPO has to teach that.
    config.sft.update(batch_size=7, error_free=True, skill_share=0.15)
    # Credit goes mostly to the turn at which siblings parted. Otherwise an episode that unlocks an order and
    # stops, the best of its group at first, teaches the stopping too, and some seeds never try again.
    config.grpo.step_weight = 20.0
    config.optimizer.update(learning_rate=1e-5, pack_tokens=512)
    config.teacher.max_hint_tokens = 64
    config.skills.per = "family"
    config.eval.update(every=4, max_validation_tasks=32, max_test_tasks=64)
    config.records.keep_checkpoints = 1
    return config
