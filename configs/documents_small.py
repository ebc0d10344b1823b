"""SmolLM2-135M-Instruct on easy generated articles: a warm start from the expert, then GRPO."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.load_config("quickstart")
    config.steps = 6
    config.env.name = "documents"
    config.env.kwargs = {"level": "easy"}
    config.rollout.update(
        tasks=3, group_size=4, max_turns=5, max_tokens=384, max_reply_tokens=96, capped="zero"
    )
    config.warm_start.update(steps=8, learning_rate=1e-4)
    config.sft.update(batch_size=2, error_free=False, skill_share=0.0)
    config.optimizer.learning_rate, config.grpo.step_weight = 2e-5, None
    config.eval.update(every=3, max_validation_tasks=8, max_test_tasks=24, temperatures=(0.0,))
    return config
