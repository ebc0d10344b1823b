"""A loop of one's own, as one host or as one of several: `python -m tests.training.own_host FOLDER`."""

import functools
import sys

import optax
from jax._src.lib import _jax

import agent_rl
from agent_rl import advantages, losses
from tests.training.pod import Uneven

_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
folder, mesh = sys.argv[1], agent_rl.make_mesh()
model = agent_rl.new_model(["train again"], mesh=mesh, width=16, mlp_width=32, layers=1)
state = agent_rl.init(model, optax.sgd(0.1, momentum=0.9))
sampler = agent_rl.Sampler(state, max_tokens=64, max_reply_tokens=4)
for step in range(2):
    groups = agent_rl.roll_out(sampler, Uneven, Uneven().tasks("train")[:3], group_size=[4, 2, 3], seed=step)
    batch = agent_rl.make_batch(groups, advantages.centered)
    batch = batch.replace(
        teacher_logp=agent_rl.score(model, batch, context=lambda *_: "hint", pack_tokens=128)
    )
    loss = losses.Mixture(losses.LossWeights(policy=1.0, teacher=0.1))
    state, _ = agent_rl.update(state, batch, loss, pack_tokens=128)
    agent_rl.save(state, f"{folder}/states")
    state = agent_rl.restore(state, f"{folder}/states")
    sampler.set_weights(state)
agent_rl.export(state.model, f"{folder}/export")
