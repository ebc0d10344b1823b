"""GRPO in a plain loop, on a model from scratch: python examples/own_loop.py

The agent is told a colour, and must remember it for one turn. Nothing is downloaded.
"""

import numpy as np
import optax

import agent_rl
from agent_rl import Action, Start, Step, Task, advantages, losses

COLOURS = ["red", "green", "blue", "gold"]


class Recall:
    def reset(self, task: Task) -> Start:
        self.colour, self.asked = task.data["colour"], False
        return Start([{"role": "user", "content": f"remember {self.colour}"}])

    def step(self, action: Action) -> Step:
        if not self.asked:
            self.asked = True
            return Step("which colour?")
        solved = action.text == self.colour
        return Step(done=True, success=solved, reward=solved + 0.1 * (action.text in COLOURS))


def loss(tokens: losses.Tokens):
    return losses.clipped_policy_gradient(tokens.logp, tokens.old_logp, tokens.advantage)


def main(steps: int = 30) -> None:
    tasks = [Task(colour, {"colour": colour}) for colour in COLOURS]
    texts = [*COLOURS, *(f"remember {colour}" for colour in COLOURS), "which colour?"]
    model = agent_rl.new_model(texts, width=64, mlp_width=128, layers=2)
    state = agent_rl.init(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-3)))
    sampler = agent_rl.Sampler(state, max_tokens=64, max_reply_tokens=1)

    def success() -> float:
        groups = agent_rl.roll_out(sampler, Recall, tasks, temperature=0)
        return float(np.mean([episode.success for group in groups for episode in group]))

    print(f"Success before: {success():.0%}")
    for step in range(steps):
        groups = agent_rl.roll_out(sampler, Recall, tasks, group_size=32, seed=step)
        batch = agent_rl.make_batch(groups, advantages.group_relative)
        state, metrics = agent_rl.update(state, batch, loss, pack_tokens=1024)
        sampler.set_weights(state)
        if step % 10 == 9:
            reward = np.mean([episode.reward for episode in batch.episodes])
            print(f"Step {state.version}: reward {reward:.2f}, gradient norm {metrics['grad_norm']:.2f}")
    print(f"Success after: {success():.0%}")


if __name__ == "__main__":
    main()
