"""A short trial of a config on the hardware at hand, with a verdict on each thing that could be wrong."""

import contextlib
import dataclasses
import math
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from agent_rl import hosts, presets, runtime
from agent_rl.config import Config
from agent_rl.data import storage
from agent_rl.episode import Turn
from agent_rl.errors import UsageError
from agent_rl.learning import packing, scoring
from agent_rl.learning.batch import Batch, make_batch
from agent_rl.learning.programs import Loss, as_argument
from agent_rl.learning.state import trainable, with_weights
from agent_rl.learning.update import gradient
from agent_rl.losses import Tokens
from agent_rl.model import BATCH, Architecture, Variables, fused, rounding
from agent_rl.model.attention import tree_attention
from agent_rl.model.kinds import Attention
from agent_rl.runs import steps
from agent_rl.runs.display import Display
from agent_rl.runs.run import Run
from agent_rl.runs.setup import set_up
from agent_rl.runs.store.checkpoints import CheckpointId, Checkpoints
from agent_rl.runs.student import abstract

SAMPLER_GAP = {"float32": 1e-3, "bfloat16": 0.05}
"""The most that sampler and trainer may differ in a token's log-probability, on average."""
KERNEL_GAP = 0.02
"""The most that the fused kernel may differ from the plain path, relatively. bfloat16 rounds by 0.004."""
_NUDGE = 2.0**-11
"""Of a weight's size. That is a sixteenth to an eighth of the way to the next bfloat16 number."""
_ARRIVING = (0.8, 1.25)

Finding = tuple[bool | None, str]


class Verdict(NamedTuple):
    name: str
    passed: bool | None
    """None where there was nothing to check."""
    detail: str
    seconds: float


class _Quiet(Display):
    def warn(self, *_: Any) -> None:
        """Advice on a long run does not apply to one step."""


def check(config: Config, workdir: epath.PathLike | None, report: Callable[[Verdict], None]) -> bool:
    """Whether nothing failed. It works in a new folder inside `workdir`, and removes that afterwards."""
    runtime.start()
    if workdir is None and jax.process_count() > 1:
        raise UsageError("Several hosts need a folder that they all reach. Name one with --workdir.")
    with hosts.together(), contextlib.ExitStack() as stack:
        parent = storage.absolute(workdir or stack.enter_context(tempfile.TemporaryDirectory()))
        path = parent / f"check-{hosts.gather(uuid.uuid4().hex[:8])[0]}"
        if hosts.is_first():
            stack.callback(storage.remove_tree, path)
        trial = _Trial(set_up(_shortened(config), path, None, _Quiet(), stack)[0], config)
        passed = True
        for verdict in trial.verdicts():
            passed &= verdict.passed is not False
            if hosts.is_first():
                report(verdict)
        return all(hosts.gather(passed))


def _shortened(config: Config) -> Config:
    """The same models, mesh and token cap, with a group of short episodes for each host."""
    changes = {
        "method": {"sft": "grpo", "decision_sft": "decision_grpo"}.get(config.method, config.method),
        "steps": 1,
        "warm_start.steps": 0,
        "rollout.tasks": jax.process_count(),
        "rollout.group_size": 4,
        "rollout.max_turns": min(config.rollout.max_turns, 2),
        "rollout.max_reply_tokens": min(config.rollout.max_reply_tokens, 64),
        "rollout.capped": "keep",
        "rollout.refills": 0,
        "optimizer.minibatches": 1,
        "optimizer.epochs": 1,
        "teacher.acts": False,
        "decision.states": 64,
        "decision.threshold": 0,
        "eval.max_validation_tasks": 0,
        "eval.max_test_tasks": 0,
    }
    return presets.resolve(config, [f"{key}={value}" for key, value in changes.items()])


def _with_likelihood(loss: Loss, tokens: Tokens) -> jax.Array:
    return loss(tokens) - tokens.logp


class _Trial:
    def __init__(self, run: Run, config: Config):
        self._run, self._config = run, config
        self._batch: Batch
        # Short episodes often all score alike. The likelihood gives them a gradient all the same.
        self._loss = jax.tree_util.Partial(_with_likelihood, as_argument(run.method.loss))
        self._before: np.ndarray

    def verdicts(self) -> Iterator[Verdict]:
        yield _verdict("small updates", self._small_updates)
        yield (first := _verdict("one step", self._step))
        yield _verdict("fused and plain attention", self._attention)
        later = {
            "sampler and trainer": self._sampler,
            "save and restore": self._checkpoint,
            "the longest episode": self._longest,
        }
        for name, find in later.items():
            yield _verdict(name, find if first.passed else lambda: (None, "it needs a step"))

    def _small_updates(self) -> Finding:
        """The sampler's gap cannot show this: both sides would agree on weights that do not move."""
        model = self._run.student
        if model.dtype == "float32":
            return None, "float32 rounds no weights"
        if model.architecture.lora_rank:
            return None, "an adapter starts at zero, where rounding hides nothing"
        params = model.variables["params"]
        share = arriving_share(params)
        rounded = with_weights(model, {"params": rounding.policy(params, model.dtype)})
        ids = np.random.default_rng(0).integers(model.architecture.vocab_size, size=8)
        trained, expected = (scoring.token_logprobs(one, ids.tolist()) for one in (model, rounded))
        same = np.array_equal(trained, expected)
        low, high = _ARRIVING
        return low <= share <= high and same, (
            f"{share:.0%} of a small update reaches the {model.dtype} weights (limits {low:.0%} and "
            f"{high:.0%}), and the trainer {'uses' if same else 'does not use'} exactly those"
        )

    def _step(self) -> Finding:
        method, rate = self._run.method, self._config.optimizer.learning_rate
        self._run.weights.begin_stage(method.snapshots)
        self._batch = batch = steps.labelled(method, steps.collected(method, 1), 1)
        if not batch.counted:
            return False, "every episode's environment failed; try it with agent-rl play"
        row, self._before = steps.learn(method, batch, self._loss, rate, 1)
        detail = (
            f"{len(batch.counted)} episodes, loss {row['loss']:.3g}, gradient norm {row['grad_norm']:.3g}"
        )
        return math.isfinite(row["loss"]) and row["grad_norm"] > 0, detail

    def _sampler(self) -> Finding:
        batch, limit = self._batch, SAMPLER_GAP[self._run.student.dtype]
        if np.isnan(batch.sampler_logp).all():
            return None, "the method samples nothing"
        gaps = np.abs(self._before - batch.sampler_logp)
        gaps = np.concatenate([gaps[batch.spans[index]] for index in batch.counted])
        sizes = f"{gaps.mean():.1e} on average (limit {limit:g}) and {gaps.max():.1e} at most"
        return bool(gaps.mean() <= limit), f"{len(gaps)} log-probabilities differ by {sizes}"

    def _attention(self) -> Finding:
        model, config = self._run.student, self._config
        arch, size = (
            model.architecture,
            packing.buckets(config.optimizer.pack_tokens, config.rollout.max_tokens)[-1],
        )
        shapes, gaps = sorted({(m.kv_heads, m.head_dim) for m in arch.caches if isinstance(m, Attention)}), []
        for kv_heads, head_dim in shapes:
            if kernel := fused.choose(model.mesh.abstract_mesh, jnp.dtype(model.dtype), size, head_dim):
                shaped = dataclasses.replace(arch, kv_heads=kv_heads, head_dim=head_dim)
                gaps.append(kernel_gap(kernel, shaped, model.mesh, size))
        if not gaps:
            device = model.mesh.devices.flat[0].device_kind
            return None, f"no fused kernel serves {model.dtype} heads of {arch.head_dim} on {device}"
        gap = float(np.max(gaps))
        return (
            gap <= KERNEL_GAP,
            f"values and gradients of {size} tokens differ by {gap:.1e} (limit {KERNEL_GAP})",
        )

    def _checkpoint(self) -> Finding:
        weights, checkpoints = self._run.weights, Checkpoints(self._run.folder.path)
        before, mark = self._run.score(self._run.student, self._batch), CheckpointId("check", 1)
        size = sum(x.nbytes for x in jax.tree.leaves(weights.arrays()))
        checkpoints.save(mark, weights.arrays(), {})
        weights.restore(lambda like: checkpoints.restore(mark, like), {})
        like = abstract({"trainable": trainable(self._run.student)})
        model = with_weights(self._run.student, checkpoints.restore(mark, like)["trainable"])
        same = np.array_equal(self._run.score(model, self._batch), before, equal_nan=True)
        return (
            same,
            f"{size / 2**20:,.0f} MiB came back, and {'scores' if same else 'does not score'} as before",
        )

    def _longest(self) -> Finding:
        config, episode = self._config, self._batch.episodes[self._batch.counted[0]]
        tokens = config.rollout.max_tokens
        ids = np.resize(episode.turns[0].context, tokens).tolist()
        turn = Turn(context=ids[:-1], starts_segment=True, tokens=ids[-1:])
        batch = make_batch([[dataclasses.replace(episode, turns=[turn])]])
        batch = batch.replace(extra=dict.fromkeys(self._batch.extra, [1.0]))
        teacher = self._batch.teacher
        batch = dataclasses.replace(
            batch, teacher=teacher and dataclasses.replace(teacher, states=teacher.states[:1])
        )
        sizes = config.optimizer.pack_tokens, config.model.remat
        _, loss, _ = gradient(self._run.student, batch, [0], self._loss, *sizes)
        return math.isfinite(loss), f"the gradient of {tokens} tokens fits in memory, with loss {loss:.3g}"


def _verdict(name: str, find: Callable[[], Finding]) -> Verdict:
    start = time.perf_counter()
    try:
        passed, detail = find()
    except (jax.errors.JaxRuntimeError, NotImplementedError, UsageError) as error:
        passed, detail = False, " ".join(str(error).split())[:600]
    return Verdict(name, passed, detail, time.perf_counter() - start)


@jax.jit
def _arriving(weight: jax.Array) -> jax.Array:
    """The summed relative change between a nudge down and a nudge up: when rounded, and when exact."""
    up, down = (rounding.nearest(weight * (1 + sign * _NUDGE), jnp.bfloat16) for sign in (1, -1))
    moved = jnp.where(weight != 0, (up - down) / weight, 0)
    return jnp.stack([moved.sum(), 2 * _NUDGE * jnp.sum(weight != 0, dtype=jnp.float32)])


def arriving_share(params: Variables) -> float:
    """How much of a change that is far below bfloat16's precision shows in the rounded matrices."""
    matrices = [weight for path, weight in jax.tree.leaves_with_path(params) if rounding.is_matrix(path)]
    arrived, due = np.sum([np.asarray(_arriving(weight)) for weight in matrices], axis=0)
    return float(arrived / due)


def kernel_gap(kernel: fused.Kernel, arch: Architecture, mesh: Mesh, size: int) -> float:
    """The largest relative error of `kernel`'s output and gradients, in each window.

    It tries a random tree, and a row with one episode and padding, for which a GPU has another kernel.
    """
    random, rows = np.random.default_rng(0), scoring.batch_rows(mesh)
    paths = [random.integers(2**20, size=size // 2, dtype=np.int32)]
    for _ in range(8 * rows):  # Each leaves an earlier one at a random token.
        stem = paths[random.integers(len(paths))]
        branch = random.integers(2**20, size=random.integers(2, size // 4), dtype=np.int32)
        paths.append(np.concatenate([stem[: random.integers(size // 2)], branch]))
    trees = []
    for episodes in (paths, list(random.integers(2**20, size=(rows, size - 7), dtype=np.int32))):
        segments = [packing.Segment(ids, np.array([len(ids) - 1]), 0) for ids in episodes]
        trees.append(scoring.split_rows(next(packing.pack(segments, rows, size)).pack.tree, mesh))

    @jax.jit
    def gap(tree: Any, window: jax.Array) -> jax.Array:
        def draw(seed: int, heads: int, scale: float = 1.0) -> jax.Array:
            x = scale * jax.random.normal(jax.random.key(seed), (*tree.ends.shape, heads, arch.head_dim))
            return jax.lax.with_sharding_constraint(
                x.astype("bfloat16"), NamedSharding(mesh, P(BATCH, None, "tensor"))
            )

        inputs = draw(0, arch.heads, 2 * arch.head_dim**-0.5), draw(1, arch.kv_heads), draw(2, arch.kv_heads)

        def results(kernel: fused.Kernel | None) -> list[jax.Array]:
            attend = tree_attention(tree, lambda *_: kernel)
            out, back = jax.vjp(lambda q, k, v: attend(q, k, v, jnp.int32(0), window, None)[0], *inputs)
            return [x.astype(jnp.float32) for x in (out, *back(draw(3, arch.heads)))]

        pairs = zip(results(kernel), results(None), strict=True)
        return jnp.stack([jnp.sqrt(jnp.sum((a - b) ** 2) / jnp.sum(b**2)) for a, b in pairs]).max()

    with jax.set_mesh(mesh):
        return float(
            np.max([gap(tree, np.int32(window)) for tree in trees for window in sorted(set(arch.windows))])
        )
