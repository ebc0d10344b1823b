"""Find a number by halving: agent-rl play --env=examples.guess:Guess"""

from agent_rl import Action, Env, Start, Step, Task


class Guess(Env):
    def tasks(self, split: str) -> list[Task]:
        remainders = {"train": (0, 1, 2), "validation": (3,), "test": (4,)}[split]
        return [Task(str(n), {"number": n}, "guess") for n in range(1, 101) if n % 5 in remainders]

    def reset(self, task: Task) -> Start:
        self.number, self.low, self.high = int(task.data["number"]), 1, 100
        return Start([{"role": "user", "content": "Guess my number, from 1 to 100."}])

    def step(self, action: Action) -> Step:
        if not action.text.strip().isdecimal():
            return Step("Reply with a number.")
        guess = int(action.text)
        if guess == self.number:
            return Step("Right.", done=True, completion=1.0)
        if guess < self.number:
            self.low = max(self.low, guess + 1)
            return Step("Higher.")
        self.high = min(self.high, guess - 1)
        return Step("Lower.")

    def expert(self) -> Action:
        return Action(str((self.low + self.high) // 2))
