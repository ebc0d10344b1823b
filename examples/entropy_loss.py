"""A loss term from outside the package: --config.losses=examples.entropy_loss:entropy_bonus"""

import jax

from agent_rl import losses


def entropy_bonus(tokens: losses.Tokens) -> jax.Array:
    """Its expected gradient is that of -0.01 times the policy's entropy."""
    return 0.01 * jax.lax.stop_gradient(tokens.logp) * tokens.logp
