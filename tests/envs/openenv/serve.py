"""Serves small environments with the real OpenEnv, each under its own path, on an inherited socket."""

import random
import sys
import time
from typing import Literal

import fastapi
import fastmcp
import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Guess(Action):
    guess: str


class Hint(Observation):
    hint: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, top=100):
        self.number = random.Random(seed).randint(1, top)
        return Hint(hint=f"Guess a number up to {top}.", metadata={"number": self.number})

    def step(self, action):
        if action.guess == "raise":
            raise RuntimeError("the dice fell off the table")
        if action.guess == "invalid":
            return Hint(hint=None)
        if action.guess == "sleep":
            time.sleep(3)
        if not action.guess.isdecimal():
            return Hint(hint="Say a number.")
        guess = int(action.guess)
        hint = "right" if guess == self.number else "higher" if guess < self.number else "lower"
        return Hint(hint=hint, done=hint == "right", reward=hint == "right", metadata={"number": self.number})


class Move(Action):
    """Walk along the line."""

    direction: Literal["left", "right"]
    steps: int = 1


class Place(Observation):
    position: int
    goal: int


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self):
        self.position = 0
        return Place(position=0, goal=4)

    def step(self, action):
        change = action.steps if action.direction == "right" else -action.steps
        self.position += change
        return Place(position=self.position, goal=4, reward=change, done=self.position == 4)


class Calculator(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = fastmcp.FastMCP("calculator")

        @server.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers."""
            return a + b

        super().__init__(server)

    def reset(self):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


if __name__ == "__main__":
    app = fastapi.FastAPI()
    app.mount("/guess", create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=16))
    app.mount("/single", create_fastapi_app(Guessing, Guess, Hint))
    app.mount("/walk", create_fastapi_app(Walk, Move, Place, max_concurrent_envs=16))
    app.mount(
        "/mcp", create_fastapi_app(Calculator, CallToolAction, CallToolObservation, max_concurrent_envs=16)
    )
    uvicorn.run(app, fd=int(sys.argv[1]), log_level="critical")
