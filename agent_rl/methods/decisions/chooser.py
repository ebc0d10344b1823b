"""A model that answers multiple-choice questions, and the calibration that is stored with it."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from jax.sharding import Mesh

from agent_rl import stopping
from agent_rl.chat import Chat
from agent_rl.data import decision_records, storage
from agent_rl.data.decision_records import WHICH_TOOL
from agent_rl.episode import Decision, Message, Tool, plain_message
from agent_rl.errors import UsageError
from agent_rl.learning import options
from agent_rl.methods.decisions.calibration import Calibration
from agent_rl.methods.decisions.knockout import knockout
from agent_rl.methods.decisions.menu import state_text
from agent_rl.methods.decisions.prompts import Prompts
from agent_rl.model import Model
from agent_rl.runs import models
from agent_rl.runs.store import folder
from agent_rl.runs.store.checkpoints import UNFINISHED, Checkpoints
from agent_rl.sampling.weights import host_mesh, sampling_copy

CALIBRATION_FILE = "chooser.json"
_SMALLEST_PACK = 256


class Scorer:
    """A `Score` from a model. Every host must make it, and may then call it alone."""

    def __init__(self, model: Model, prompts: Prompts, pack_tokens: int):
        if model.mesh.is_multi_process:
            mesh = host_mesh(model.mesh)
            model = dataclasses.replace(
                model, variables=sampling_copy(model.variables, mesh, model.dtype), mesh=mesh
            )
        self._model, self._prompts, self._pack_tokens = model, prompts, pack_tokens

    def __call__(self, decisions: Sequence[Decision]) -> list[np.ndarray | None]:
        with stopping.interruptible():
            return knockout(self._lettered, decisions, len(self._prompts.letters))

    def _lettered(self, decisions: Sequence[Decision]) -> list[np.ndarray | None]:
        prompts = list(map(self._prompts.ids, decisions))
        segments = [options.segment(ids, place) for place, ids in enumerate(prompts) if ids]
        counts = np.array([len(decision.options) for decision in decisions], np.int32)
        rows = options.score(self._model, segments, self._prompts.letters, counts, 1.0, self._pack_tokens)
        if any(
            ids and not np.isfinite(row[:n]).all() for ids, row, n in zip(prompts, rows, counts, strict=True)
        ):
            raise UsageError("The chooser's logits are not finite. Its weights have diverged or are damaged.")
        return [
            row[:n].astype(float) if ids else None for ids, row, n in zip(prompts, rows, counts, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class Choice:
    """A chooser's answer."""

    option: str
    """The likeliest."""
    probabilities: dict[str, float]
    """Of each option, at the fitted temperature."""
    defer: bool
    """The gate's verdict: whether the executor should decide instead."""


class Chooser:
    """A trained decision model. Make one with `load_chooser`."""

    def __init__(self, model: Model, name: str, calibration: Calibration):
        prompts = Prompts(Chat.load(model.folder, thinking=False), name, model.architecture.context)
        self.score, self.calibration = Scorer(model, prompts, _SMALLEST_PACK), calibration
        self._context = model.architecture.context

    def choose(
        self,
        state: str | Sequence[Message],
        options: Sequence[str],
        question: str = WHICH_TOOL,
        *,
        tools: Sequence[Tool] = (),
    ) -> Choice:
        """Scores any number of options.

        Args:
            state: The conversation so far as OpenAI-style messages, or the `state` of a recorded decision.
            options: Different texts.
            question: Worded as in training.
            tools: The schemas, if they had descriptions in training. They go with messages only.
        """
        try:
            texts = decision_records.checked_options(options)
        except ValueError as error:
            raise UsageError(f"Cannot choose: {error}.") from None
        if not isinstance(state, str | list | tuple) or not isinstance(question, str):
            raise UsageError("Cannot choose: state must be text or a list of messages, and question text.")
        try:
            text = state if isinstance(state, str) else state_text([*map(plain_message, state)], tools or ())
        except (KeyError, TypeError, AttributeError):
            form = '{"type": "function", "function": {"name", "description", "parameters"}}'
            raise UsageError(f"Cannot choose: tools must be a list of {form}.") from None
        (logits,) = self.score([Decision(text, question, texts)])
        if logits is None:
            raise UsageError(f"The prompt is longer than the model's context of {self._context} tokens.")
        probabilities = self.calibration.probabilities(logits)
        by_option = dict(zip(texts, probabilities.tolist(), strict=True))
        return Choice(texts[probabilities.argmax()], by_option, self.calibration.defers(probabilities))


def load_chooser(
    name_or_folder: epath.PathLike,
    dtype: str = "float32",
    *,
    step: str | int = "best",
    mesh: Mesh | None = None,
) -> Chooser:
    """Loads a run of a decision method, or its export, with its temperature and gate.

    Any other model has no gate, so it always defers. The arguments are those of `load_model`.
    """
    model = models.load_model(name_or_folder, dtype, step=step, mesh=mesh)
    return Chooser(model, str(name_or_folder), stored_calibration(name_or_folder, step) or Calibration())


def is_chooser(name_or_folder: epath.PathLike) -> bool:
    """Whether a decision method trained this run or export."""
    if folder.is_run(path := storage.absolute(name_or_folder)):
        return folder.read_config(path).decides
    return (models.description(name_or_folder) / CALIBRATION_FILE).exists()


def stored_calibration(name_or_folder: epath.PathLike, step: str | int = "best") -> Calibration | None:
    path = storage.absolute(name_or_folder)
    if folder.is_run(path):
        checkpoints = Checkpoints(path)
        state = checkpoints.state(mark := checkpoints.choose(step))
        if UNFINISHED in state and folder.read_config(path).decides:
            logging.getLogger(__name__).warning(
                "The run %s was stopped before %s got its temperature and gate. Resume it to fit them.",
                path,
                mark,
            )
        stored = state.get("calibration")
        return stored and Calibration(**stored)
    path = models.description(name_or_folder) / CALIBRATION_FILE
    try:
        return _checked(storage.read_document(path)) if path.exists() else None
    except UsageError:
        raise
    except (ValueError, OSError) as error:
        raise UsageError(f"{path} is damaged ({error}). Export the run again.") from None


def _checked(document: Mapping[str, Any]) -> Calibration:
    temperature, threshold = document.get("temperature"), document.get("threshold")
    if not isinstance(temperature, int | float) or not 0 < temperature < math.inf:
        raise ValueError("its temperature must be a number above 0")
    if threshold is not None and not (isinstance(threshold, int | float) and 0 <= threshold <= 1):
        raise ValueError("its threshold must be null or a number from 0 to 1")
    return Calibration(temperature, threshold)
