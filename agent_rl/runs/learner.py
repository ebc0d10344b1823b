"""The student's weights and optimiser state, and the host's side of updating them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agent_rl import losses, plugins, seeds, stopping
from agent_rl.config import Config, OptimizerConfig
from agent_rl.errors import describe
from agent_rl.errors import UsageError
from agent_rl.model import Model, Variables
from agent_rl.methods import hints
from agent_rl.learning import routes
from agent_rl.learning import packing
from agent_rl.learning import scoring
from agent_rl.learning import update
from agent_rl.learning.batch import Batch
from agent_rl.learning.speed import Meter


def learning_rate(config: OptimizerConfig, peak: float, step: int, steps: int) -> float:
    """The rate at `step`, counted from 1, of a stage of `steps`. The last step still learns."""
    if step <= config.warmup_steps:
        return peak * step / (config.warmup_steps + 1)
    done = (step - config.warmup_steps - 1) / (steps - config.warmup_steps)
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * shapes[config.schedule]


def make_objective(config: Config) -> update.Objective:
    """The config's loss terms. A user's own are tried on shapes alone, so that mistakes show at once."""
    extra = tuple(plugins.load(spec, "loss") for spec in config.losses)
    values = jax.ShapeDtypeStruct((2, 3), jnp.float32)
    tokens = losses.Tokens(*[values] * len(losses.Tokens._fields))._replace(graded=values.update(dtype=bool))  # type: ignore
    for spec, term in zip(config.losses, extra, strict=True):
        try:
            result = jax.eval_shape(term, tokens)
        except Exception as error:
            raise UsageError(f"The loss {spec} raised {describe(error)}") from error
        if getattr(result, "shape", None) != values.shape:
            raise UsageError(f"The loss {spec} must return one value for each token, shaped like its logp.")
    return update.Objective(config.grpo, config.teacher.term, extra)


def snapshots(config: Config) -> tuple[str, ...]:
    """The copies of the weights that the method needs. A teacher synchronised each step is none."""
    lags = config.has_teacher and config.method != "opd" and config.teacher.sync_every != 1
    return ("teacher",) * lags + ("reference",) * (config.kl_weight > 0)


def _host_copy(tree: Any) -> Callable[[], Any]:
    """Copies this host's shards into its memory, and returns a function that makes the tree again."""

    def rebuilt(shape: tuple[int, ...], sharding: jax.sharding.Sharding, shards: list) -> jax.Array:
        return jax.make_array_from_single_device_arrays(shape, sharding, [jax.device_put(*s) for s in shards])

    leaves, structure = jax.tree.flatten(tree)
    copies = [
        (
            leaf.shape,
            leaf.sharding,
            [(np.array(shard.data), shard.device) for shard in leaf.addressable_shards],
        )
        for leaf in leaves
    ]
    return lambda: jax.tree.unflatten(structure, [rebuilt(*copy) for copy in copies])


@dataclasses.dataclass(frozen=True)
class Lesson:
    """What to learn from a batch."""

    batch: Batch
    weights: update.Weights
    temperature: float
    counted: Sequence[int]
    """The episodes whose tokens are in the denominator."""
    trained: Sequence[int]
    """Those of them that carry gradient. The others need no pass."""


class Learner:
    """Holds the device state. `state` is everything of it that changes, and what a checkpoint stores."""

    def __init__(self, model: Model, config: Config, objective: update.Objective):
        self._config, self._objective = config, objective
        self._model = dataclasses.replace(model, variables={})
        name = "lora" if "lora" in model.variables else "params"
        self.frozen = {key: value for key, value in model.variables.items() if key != name}
        self.state: dict[str, Any] = {"trainable": {name: model.variables[name]}}
        self._updated = False
        self._before_updates: Callable[[], dict[str, Any]] | None = None

    def commit(self) -> None:
        """The step that `learn` took is whole, and will not be undone."""
        self._updated, self._before_updates = False, None

    def roll_back(self) -> bool:
        """Returns to the last `commit`, and says whether that was possible."""
        if self._updated and self._before_updates:
            del self.state["trainable"], self.state["optimizer"]  # The old and the new need not fit together.
            self.state |= self._before_updates()
            self.commit()
        return not self._updated

    def model(self, trainable: Variables | None = None) -> Model:
        """The student as it is now, until the next update, or with other trainable weights."""
        return dataclasses.replace(
            self._model, variables=self.frozen | (trainable or self.state["trainable"])
        )

    def begin_stage(self, snapshots: Sequence[str]) -> None:
        """Starts the optimiser afresh, and keeps a copy of the weights under each of these names."""
        self.state = {"trainable": self.state["trainable"]}
        with jax.set_mesh(self._model.mesh):
            self.state["optimizer"] = update.new_moments(self.state["trainable"])
        for name in snapshots:
            self.snapshot(name)

    def snapshot(self, name: str) -> None:
        self.state.pop(name, None)  # The old copy and the new one need not fit together.
        self.state[name] = jax.tree.map(jnp.copy, self.state["trainable"])

    def score(
        self,
        model: Model,
        lesson: Lesson,
        indices: Sequence[int],
        meter: Meter,
        opening: Callable | None = None,
    ) -> np.ndarray:
        batch, config = lesson.batch, self._config
        pack_tokens = hints.pack_tokens(config) if opening else config.optimizer.pack_tokens
        segments = batch.segments(indices, opening)
        if all(model.variables.get(name) is part for name, part in self.state["trainable"].items()):
            segments = self._routed(segments, batch.episodes, model)
        return batch.logprobs(model, segments, lesson.temperature, pack_tokens, meter)

    def _routed(self, segments: list[packing.Segment], episodes: Any, model: Model) -> list[packing.Segment]:
        """Only the model that chose the routes replays them."""
        acted = not self._config.teacher.acts
        return routes.replayed(segments, episodes, model.architecture) if acted else segments

    def learn(
        self, lesson: Lesson, rate: float, step: int, meter: Meter
    ) -> tuple[dict[str, Any], np.ndarray]:
        """Takes the step's updates. Returns their metrics, and the log-probabilities from before them."""
        batch, parts = lesson.batch, self._minibatches(lesson, step)
        before = None
        if len(parts) > 1:
            self._before_updates = _host_copy({key: self.state[key] for key in ("trainable", "optimizer")})
            before = self.score(self.model(), lesson, lesson.trained, meter)
            batch.old_logp = np.where(np.isnan(batch.old_logp), before, batch.old_logp)
        results = []
        for counted in parts:
            if trained := sorted(set(counted) & set(lesson.trained)):
                loss, norm, logp = self._update(
                    lesson, trained, self._denominator(lesson, counted), rate, meter
                )
                results.append((loss, norm))
                before = logp if before is None else before
        if not results:  # The sampler's gap is still measured.
            before = self.score(self.model(), lesson, lesson.counted[:1], meter)
        finite = [result for result in results if math.isfinite(result[1])]
        loss, norm = np.mean(finite, axis=0).tolist() if finite else [math.nan if results else 0.0] * 2
        row = {"loss": loss, "grad_norm": norm, "learning_rate": rate, "updates": len(finite)}
        assert before is not None
        row |= routes.load(batch.episodes, self._model.architecture)
        return row | {"non_finite_updates": len(results) - len(finite)}, before

    def gradient(
        self, lesson: Lesson, trained: Sequence[int], meter: Meter
    ) -> tuple[Variables, float, np.ndarray]:
        """The summed gradient and loss of these episodes, and their log-probabilities."""
        model, batch = self._model, lesson.batch
        packs = packing.pack(
            self._routed(batch.segments(trained), batch.episodes, model),
            scoring.batch_rows(model.mesh),
            self._config.optimizer.pack_tokens,
            batch.room,
        )
        values, results = [], []
        with jax.set_mesh(model.mesh):
            total = update.zeros_like(self.state["trainable"])
            for packed in packs:
                arrays = (packed.pack, batch.signals(packed.origins), packed.origins >= 0)
                total, value, logp = update.accumulate(
                    total,
                    self.state["trainable"],
                    self.frozen,
                    *scoring.split_rows(arrays, model.mesh),
                    update.Weights(*np.float32(lesson.weights)),  # type: ignore
                    np.float32(lesson.temperature),
                    scoring.split_rows(batch.option_signals(packed.origins), model.mesh),
                    arch=model.architecture,
                    dtype=model.dtype,
                    remat=self._config.model.remat,
                    objective=self._objective,
                )
                # Waiting keeps one micro-batch's activations in memory, however many are queued.
                values.append(float(value))
                stopping.check()
                results.append((packed.origins, logp))
                passes, slots = 2 if self.frozen else 3, packed.pack.tokens.size
                meter.count(model.architecture, packed.tokens, packed.targets, passes, slots)
        return total, math.fsum(values), scoring.unpack(results, batch.length)

    def _minibatches(self, lesson: Lesson, step: int) -> list[Sequence[int]]:
        """Siblings stay together where they can, to share their prompt."""
        config, parts = self._config.optimizer, []
        if lesson.weights.likelihood:
            return [lesson.counted]
        for epoch in range(config.epochs):
            groups = np.asarray(lesson.counted, int) // self._config.rollout.group_size
            ranks = seeds.generator(self._config.seed, "minibatches", step, epoch).random(
                len(lesson.batch.spans)
            )
            order = np.asarray(lesson.counted, int)[np.argsort(ranks[groups], kind="stable")]
            parts += [part.tolist() for part in np.array_split(order, config.minibatches)]
        return parts

    def _denominator(self, lesson: Lesson, counted: Sequence[int]) -> int:
        if self._config.grpo.constant_denominator and not lesson.weights.likelihood:
            return len(counted) * self._config.rollout.max_reply_tokens
        return sum(lesson.batch.spans[index].stop - lesson.batch.spans[index].start for index in counted)

    def _update(
        self, lesson: Lesson, trained: Sequence[int], denominator: int, rate: float, meter: Meter
    ) -> tuple[float, float, np.ndarray]:
        batch = lesson.batch
        if self._config.grpo.objective == "gspo" and not np.isnan(batch.old_logp).all():
            gaps = self.score(self.model(), lesson, trained, meter) - batch.old_logp
            for span in (batch.spans[index] for index in trained):
                batch.episode_log_ratio[span] = gaps[span].mean()
        total, loss, logp = self.gradient(lesson, trained, meter)
        self._updated = True
        with jax.set_mesh(self._model.mesh):
            self.state["trainable"], self.state["optimizer"], norm = update.apply(
                self.state["trainable"],
                self.state["optimizer"],
                total,
                np.float32(denominator),
                np.float32(rate),
                config=self._config.optimizer,
            )
        return loss / denominator, float(norm), logp
