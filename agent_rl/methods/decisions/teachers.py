"""Option probabilities from a model, an endpoint or a file, and the target that they are mixed into."""

import math
from collections.abc import Sequence

import numpy as np

from agent_rl.chat import Chat
from agent_rl.data import decision_records
from agent_rl.episode import Decision
from agent_rl.errors import UsageError
from agent_rl.methods.decisions.calibration import Calibration
from agent_rl.methods.decisions.chooser import Scorer, is_chooser, stored_calibration
from agent_rl.methods.decisions.knockout import Score, knockout
from agent_rl.methods.decisions.prompts import LETTERS, Prompts, QuizPrompts, quiz_text
from agent_rl.model import Model
from agent_rl.rollout.endpoint import ContextFull, Endpoint, EndpointError

TOP_LOGPROBS = 20
"""The most that OpenAI's API lists for a token. More options than that play a knockout."""


def mixed_target(decision: Decision, gold_weight: float) -> np.ndarray:
    """α·onehot(gold) + (1 − α)·teacher if the teacher ranks gold first, and otherwise onehot(gold)."""
    onehot = np.array([option == decision.gold for option in decision.options], float)
    teacher = np.array(decision.teacher or onehot)
    if not teacher @ onehot >= teacher.max() > 0:
        return onehot
    return gold_weight * onehot + (1 - gold_weight) * teacher / teacher.sum()


def model_teacher(model: Model, name: str, pack_tokens: int) -> Score:
    """A chooser is asked as it was trained. Other models tend to answer such a prompt with `A`."""
    layout = Prompts if is_chooser(name) else QuizPrompts
    prompts = layout(Chat.load(model.folder, thinking=False), name, model.architecture.context)
    score = Scorer(model, prompts, pack_tokens)
    temperature = (stored_calibration(name) or Calibration()).temperature
    return lambda decisions: [x if x is None else x / temperature for x in score(decisions)]


def file_teacher(name: str) -> Score:
    """Looks a decision up by its state, question and options, in any order."""

    def key(decision: Decision) -> tuple:
        return decision.state, decision.question, frozenset(decision.options)

    known = {
        key(d): dict(zip(d.options, d.teacher or (), strict=True))
        for d in decision_records.read(name, ["teacher"])
    }

    def logits(decision: Decision) -> np.ndarray | None:
        with np.errstate(divide="ignore"):
            found = known.get(key(decision))
            return np.log([found[option] for option in decision.options]) if found else None

    return lambda decisions: list(map(logits, decisions))


def endpoint_teacher(endpoint: Endpoint) -> Score:
    """Reads the log-probabilities of the reply's first token."""

    def score(decisions: Sequence[Decision]) -> list[np.ndarray | None]:
        prompts = ([{"role": "user", "content": quiz_text(decision)}] for decision in decisions)
        replies = [
            endpoint.submit(p, max_tokens=1, temperature=1.0, top_logprobs=TOP_LOGPROBS) for p in prompts
        ]
        results: list[np.ndarray | None] = []
        for decision, reply in zip(decisions, replies, strict=True):
            try:
                top = reply.result().top_logprobs
            except ContextFull:
                results.append(None)
                continue
            except EndpointError as error:
                raise UsageError(f"The teacher's endpoint does not work: {error}.") from None
            if not top:
                raise UsageError("The teacher's endpoint gave no top_logprobs. Choose a model that has them.")
            results.append(_letter_logits(top, len(decision.options)))
        return results

    return lambda decisions: knockout(score, decisions, TOP_LOGPROBS)


def _letter_logits(top: Sequence[tuple[str, float]], count: int) -> np.ndarray | None:
    """`A` and ` A` are one answer. The letters that are not listed share what little they can have."""
    mass = np.array(
        [sum(math.exp(logp) for token, logp in top if token.strip() == c) for c in LETTERS[:count]]
    )
    if not mass.any():
        return None
    listed = [math.exp(logp) for _, logp in top]
    floor = min(min(listed), (1 - sum(listed)) / count)
    return np.log(np.where(mass > 0, mass, max(floor, 1e-12)))
