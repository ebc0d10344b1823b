"""An environment of verifiers that plays the user, and asks twice."""

import verifiers.v1 as vf

__all__ = ["Quiz", "Questions"]


class Question(vf.Task[vf.TaskData]):
    @vf.reward
    async def plain(self, trace) -> float:
        if "break" in trace.last_reply:
            raise KeyError("the rubric broke")
        return sum(map(str.isascii, trace.last_reply)) / (len(trace.last_reply) + 1)


class Questions(vf.Taskset[Question]):
    def load(self):
        return [Question(vf.TaskData(prompt=f"Say {n}."), self.config.task) for n in range(10)]


class Quiz(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            if not (await interaction.turn()).terminated:
                await interaction.turn("Again.")
