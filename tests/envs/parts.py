"""Parts for a mix, apart from the tests so that a worker process imports little."""

from agent_rl import Action, Start, Step, Task


class Echo:
    """It is async, its tasks have no data, and it pays only for the first."""

    async def tasks(self, split):
        return [Task(f"{split}{n}") for n in range(2)]

    async def reset(self, task):
        assert task == Task(task.id) and "/" not in task.id
        self.id = task.id
        return Start([{"role": "user", "content": task.id}])

    async def step(self, action):
        return Step(done=True, completion=float(self.id.endswith("0")), metrics={"length": len(action.text)})

    def expert(self):
        return Action("four")

    @staticmethod
    def summarize(episodes):
        return {"first": episodes[0].task.id}


def exact(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [None if right is None else reply == right for reply, right in pairs]
