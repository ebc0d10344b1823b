"""An environment in a module of its own, so that worker processes start without importing JAX."""

import os
import threading

from agent_rl import Start, Step, Task


class Faulty:
    """Of 30 tasks, one hangs, one raises and one crashes a worker's interpreter."""

    def tasks(self, split):
        return [Task(f"{split}{n}", {"number": n}) for n in range(30)]

    def reset(self, task):
        self.number = task.data["number"]
        return Start([{"role": "user", "content": "Say something."}])

    def step(self, action):
        if self.number == 1:
            threading.Event().wait()
        if self.number == 2:
            raise RuntimeError("broken")
        if self.number == 3 and os.environ["ISOLATION"] == "process":
            os.abort()
        return Step(done=True, reward=len(action.text))
