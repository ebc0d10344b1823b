"""A taskset of verifiers: a shared tool knows each code, and a tool with state opens the locker."""

import itertools
import os

import verifiers.v1 as vf

__all__ = ["Lockers"]


class State(vf.State):
    entered: int | None = None


class Data(vf.TaskData):
    code: int


class Book(vf.Toolset[vf.SharedToolsetConfig]):
    @vf.tool
    def code(self, locker: int) -> str:
        """Looks a code up."""
        return f"{locker * 11} from {os.getpid()}"


class Door(vf.Toolset[vf.ToolsetConfig, State]):
    @vf.tool
    def enter(self, code: int) -> str:
        """Enters a code."""
        self.state.entered = code
        return "Click."


class Locker(vf.Task[Data, State]):
    @classmethod
    def toolsets(cls, config):
        return [Door(vf.ToolsetConfig())]

    @vf.reward(weight=2.0)
    async def opened(self, trace) -> float:
        return float(trace.state.entered == self.data.code)

    @vf.reward(weight=0.5)
    async def polite(self, trace) -> float:
        return float("please" in trace.last_reply)

    @vf.metric
    async def replies(self, trace) -> float:
        return trace.num_turns


class Config(vf.TasksetConfig):
    first: int = 1


class Lockers(vf.Taskset[Locker, Config]):
    INFINITE = True

    @classmethod
    def toolsets(cls, config):
        return [Book(vf.SharedToolsetConfig())]

    def load(self):
        for n in itertools.count(self.config.first):
            yield Locker(
                Data(prompt=f"Open locker {n}.", system_prompt="Be brief.", code=n * 11), self.config.task
            )


if __name__ == "__main__":
    (Book if "colocated" not in os.environ["VF_CONFIG"] else Door).run()
