"""The desk's rules and its expert."""

import json
from collections.abc import Mapping
from typing import Any

from agent_rl.envs.desk import generator
from agent_rl.envs.desk.catalogue import LEVELS, OWNER, WRITES
from agent_rl.envs.protocol import Env, Start, Step
from agent_rl.episode import Action, Task, ToolCall
from agent_rl.errors import UsageError, unknown

SYSTEM = "You run an order desk."

Goal = Mapping[str, Any]


def _fold(text: str | None) -> str:
    return " ".join((text or "").casefold().split()).rstrip(".")


class Desk(Env):
    """Carries out requests about orders. A reply without a call ends the episode."""

    irreversible = frozenset(name for name, write in WRITES.items() if write.irreversible)
    """The tools whose wrong use ends the episode. An instance lists only those of its level."""

    def __init__(self, level: str = "easy") -> None:
        if level not in LEVELS:
            raise unknown("desk level", str(level), LEVELS)
        self.level = level
        self._tools = LEVELS[level].tools()
        self.irreversible = self.irreversible.intersection(self._tools)

    def tasks(self, split: str) -> list[Task]:
        """The tasks of `train`, `validation`, `test` or `shifted`."""
        return generator.generate(self.level, split)

    def reset(self, task: Task) -> Start:
        if not {"request", "records", "goals"} <= task.data.keys():
            raise UsageError(f"Task {task.id!r} is no desk task: it needs request, records and goals.")
        self._records, self._goals = task.data["records"], task.data["goals"]
        if any(goal["tool"] not in self._tools for goal in self._goals):
            raise UsageError(
                f"Task {task.id!r} needs tools that level {self.level!r} lacks. Raise the level."
            )
        self._unlocked: set[str] = set()
        self._written: dict[tuple[str, str], str] = {}
        self._ruined = self._finished = False
        # What the agent has been told. The expert acts on this alone.
        self._found: set[str] = set()
        self._seen_locked: set[str] = set()
        self._seen_missing: set[str] = set()
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task.data["request"]}]
        return Start(messages, list(self._tools.values()), self._state_key())

    def step(self, action: Action) -> Step:
        results = ["Error: not run." if self._ruined else self._answer(call) for call in action.calls]
        self._finished = not action.calls
        done = self._finished or self._ruined
        met = self._sub_goals()
        return Step(
            results or "",
            done,
            state_key=self._state_key(),
            metrics={"irreversible_errors": float(self._ruined)},
            success=all(met) if done else None,
            completion=sum(met) / len(met),
        )

    def expert(self) -> Action:
        """The next action of an agent that makes no mistake and knows only what it was told."""
        goal = next((goal for goal in self._goals if not self._met(goal)), None)
        if goal is None or self._ruined:
            return Action("Done.")
        order, *rest = self._chain(goal)
        usable = order if order in self._found else goal["quoted"]
        if usable is None or usable in self._seen_missing:
            return self._call("find_order", self._records[order]["owner"])
        for key in rest:
            if key not in self._found:
                return self._call(f"find_{self._records[key]['kind']}", usable)
            usable = key
        if usable in self._seen_locked:
            return self._call(f"unlock_{self._records[usable]['kind']}", usable)
        return self._call(goal["tool"], usable, goal["value"])

    def _parameters(self, tool: str) -> dict[str, Any]:
        return self._tools[tool]["function"]["parameters"]["properties"]

    def _call(self, tool: str, *values: str) -> Action:
        return Action(calls=(ToolCall(tool, dict(zip(self._parameters(tool), values, strict=False))),))

    def _answer(self, call: ToolCall) -> str:
        if call.name and call.name not in self._tools:
            return "Error: no such tool."
        if call.error or not call.name:
            return "Error: malformed call."
        names = list(self._parameters(call.name))
        if set(call.arguments) != set(names) or any(
            type(v) not in (str, int) for v in call.arguments.values()
        ):
            return f"Error: give {' and '.join(names)}."
        key, *values = (str(call.arguments[name]).strip() for name in names)
        if call.name in WRITES:
            return self._write(call.name, key, _fold("".join(values)))
        verb, kind = call.name.split("_")
        return self._find(kind, key) if verb == "find" else self._unlock(kind, key)

    def _exists(self, kind: str, key: str) -> bool:
        if key not in self._records and any(goal["quoted"] == key for goal in self._goals):
            self._seen_missing.add(key)
        return key in self._records and self._records[key]["kind"] == kind

    def _locked(self, key: str) -> bool:
        return self._records[key]["locked"] and key not in self._unlocked

    def _find(self, kind: str, owner: str) -> str:
        if kind != "order" and not self._exists(OWNER[kind], owner):
            return f"Error: no such {OWNER[kind]}."
        hits = {
            key: record
            for key, record in sorted(self._records.items())
            if record["kind"] == kind and _fold(record["owner"]) == _fold(owner)
        }
        if not hits:
            return "Error: no such customer."
        self._found.update(hits)
        return ", ".join(f"{key} {record.get('item', '')}".strip() for key, record in hits.items())

    def _unlock(self, kind: str, key: str) -> str:
        if not self._exists(kind, key):
            return f"Error: no such {kind}."
        if not self._locked(key):
            return "Error: not locked."
        self._unlocked.add(key)
        self._seen_locked.discard(key)
        return "Unlocked. Try again."

    def _write(self, tool: str, key: str, value: str) -> str:
        write = WRITES[tool]
        if not self._exists(write.kind, key):
            return f"Error: no such {write.kind}."
        if write.argument and write.argument.enum and value not in map(_fold, write.argument.values):
            return f"Error: no such {write.argument.name}."
        if self._locked(key):
            self._seen_locked.add(key)
            return f"Error: {write.kind} is locked."
        if write.irreversible:
            if (tool, key) in self._written:
                return "Error: already done."
            if (tool, key, value) not in ((g["tool"], g["id"], _fold(g["value"])) for g in self._goals):
                self._ruined = True
                return "Error: not what was asked."
        self._written[tool, key] = value
        return "OK."

    def _chain(self, goal: Goal) -> list[str]:
        """The ids that lead to a goal's record, from its order down."""
        chain = [goal["id"]]
        while self._records[chain[0]]["kind"] != "order":
            chain.insert(0, self._records[chain[0]]["owner"])
        return chain

    def _met(self, goal: Goal) -> bool:
        return self._written.get((goal["tool"], goal["id"])) == _fold(goal["value"])

    def _sub_goals(self) -> list[bool]:
        """Each id that had to be looked up, each lock and each write; then stopping after all of them."""
        met = []
        for goal in self._goals:
            met += [
                key in self._found or self._met(goal) for key in self._chain(goal) if key != goal["quoted"]
            ]
            if self._records[goal["id"]]["locked"]:
                met.append(goal["id"] in self._unlocked)
            met.append(self._met(goal))
        return [*met, self._finished and all(met)]

    def _state_key(self) -> str:
        ids = [sorted(keys) for keys in (self._found, self._seen_locked, self._seen_missing, self._unlocked)]
        facts = [*ids, sorted(self._written.items()), int(self._ruined), int(self._finished)]
        return json.dumps(facts, separators=(",", ":"))
