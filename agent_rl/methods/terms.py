"""The config's loss terms, and the keys that only some methods read."""

from agent_rl import plugins
from agent_rl.config import Config, SkillsConfig
from agent_rl.losses import LossWeights, Mixture

ON_POLICY = (
    "grpo.",
    "losses",
    "rollout.refills",
    "rollout.lag",
    "optimizer.minibatches",
    "optimizer.epochs",
)
TEACHING = tuple(
    f"teacher.{key}"
    for key in ("weight", "term", "model", "top_k", "sync_every", "decay", "acts", "probe_every")
)
SKILLS = tuple(f"skills.{key}" for key in vars(SkillsConfig()) if key not in ("per", "lift_window"))


def mixture(config: Config, weights: LossWeights, teaches: bool = False) -> Mixture:
    """A user's own terms are for sampled tokens, so a supervised loss does not compute them."""
    extra = () if weights.likelihood else tuple(plugins.load(spec, "loss") for spec in config.losses)
    grpo, term = config.grpo, str(config.teacher.term)
    if term.startswith("exact_"):
        term = "exact" if teaches else "reverse_kl"
    clips = grpo.clip_low, grpo.clip_high, grpo.importance_cap
    return Mixture(weights, grpo.objective, *clips, term, extra, grpo.dual_clip)
