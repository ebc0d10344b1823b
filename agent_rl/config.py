"""Every config key with its default, meaning and limits. `presets` turns files and flags into these."""

import dataclasses
from typing import Any, Literal

SCRATCH = "scratch"
METHODS = {
    "sft": "agent_rl.methods.sft.method:Sft",
    "grpo": "agent_rl.methods.grpo:Grpo",
    "opd": "agent_rl.methods.opd:Opd",
    "opsd": "agent_rl.methods.opsd:Opsd",
    "skill_sd": "agent_rl.methods.skill_sd.method:SkillSd",
    "route_sd": "agent_rl.methods.routes.teacher:RouteSd",
    "route_labels": "agent_rl.methods.routes.rivals:RouteLabels",
    "replay": "agent_rl.methods.routes.rivals:Replay",
    "decision_sft": "agent_rl.methods.decisions.method:DecisionSft",
    "decision_grpo": "agent_rl.methods.decisions.method:DecisionGrpo",
}


def key(default: Any, doc: str, **limits: float) -> Any:
    """A config key. `limits` are any of `least`, `above`, `most` and `below`."""
    metadata = {"doc": doc, **limits}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class ScratchConfig:
    """The shape of a model trained from scratch."""

    width: int = key(128, "Size of the residual stream.", least=2)
    mlp_width: int = key(384, "Hidden size of the MLP.", least=1)
    layers: int = key(4, "Number of layers.", least=1)
    heads: int = key(4, "Attention heads.", least=1)
    kv_heads: int = key(2, "Key-value heads.", least=1)
    vocab_size: int = key(512, "Upper bound of the vocabulary trained on the environment's text.", least=384)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The student."""

    name: str = key(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "A Hugging Face name or folder, a run folder, or `scratch`."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = key(
        "auto",
        "Type of the products. `auto` is bfloat16 unless the CPU has no instructions for it; a run that has "
        "begun keeps its own.",
    )
    thinking: bool | None = key(None, "The chat template's `enable_thinking`; unset leaves its default.")
    tool_syntax: Literal["auto", "json_list"] = key(
        "auto", "How calls are written. `auto` follows the chat template; SmolLM2-1.7B knows `json_list`."
    )
    lora_rank: int = key(0, "Train an adapter of this rank over frozen weights; 0 trains all.", least=0)
    lora_alpha: float = key(32.0, "The adapter's output is scaled by `lora_alpha / lora_rank`.", above=0)
    remat: Literal["full", "products", "none"] = key(
        "full", "What the backward pass computes again. `products` keeps the matrix products: faster, larger."
    )
    scratch: ScratchConfig = ScratchConfig()


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The device mesh. One axis may be -1, which takes the remaining devices."""

    data: int = key(1, "Copies of the weights.", least=-1)
    fsdp: int = key(-1, "Shards of the weights and optimiser state that also split the batch.", least=-1)
    tensor: int = key(1, "Shards of each layer, within one host. Sampling splits weights only so.", least=-1)


@dataclasses.dataclass(frozen=True)
class EnvConfig:
    """The environment and its tasks."""

    name: str = key("desk", "A built-in environment or `module:Class`.")
    kwargs: dict[str, Any] = key({}, "Arguments of the environment's constructor.")
    harness: str | None = key(None, "Your agent's `run(task, base_url)` as `module:function`, not `name`.")
    train_tasks: str | None = key(None, "A task source; unset uses the environment's own tasks.")
    validation_tasks: str | None = key(None, "The same, for choosing the best checkpoint.")
    test_tasks: str | None = key(None, "The same, for the final table.")
    held_out: float = key(
        0.0, "Share of the training tasks that goes to each other split without a source.", least=0, below=1
    )
    split_seed: int = key(0, "Chooses the tasks of `held_out`.", least=0)
    mistakes: str | None = key(None, "A file from `loops --tasks-out`. Each split gains its tasks' cuts.")
    mistake_share: float = key(0.25, "Share of training tasks that start from a mistake.", least=0, most=1)
    shuffle: bool = key(True, "Shuffle the training tasks in each pass. Switch off for a curriculum.")
    isolation: Literal["thread", "process"] = key("thread", "Where each episode's environment runs.")
    timeout: float = key(120.0, "Seconds that one `reset`, `step` or reward function may take.", above=0)
    outage_seconds: float = key(300.0, "How long training waits while every episode fails.", least=0)
    reward: str | None = key(None, "Reward functions as `module:function`, `judge` or `env`, between commas.")


@dataclasses.dataclass(frozen=True)
class RewardsConfig:
    """How the functions of `env.reward` are run and summed."""

    weights: tuple[float, ...] = key((), "One for each reward of `env.reward`; empty weighs each by 1.")
    isolation: Literal["thread", "process"] = key("thread", "Where reward functions run.")


@dataclasses.dataclass(frozen=True)
class JudgeConfig:
    """The reward `judge`: a model at `endpoint.url`."""

    rubric: str | None = key(None, "What a good episode is, in your own words.")
    model: str | None = key(None, "The model that judges.")
    mode: Literal["score", "rank"] = key("score", "It scores each episode alone, or ranks a group.")
    max_tokens: int = key(1024, "Its longest reply, reasoning included.", least=1)


@dataclasses.dataclass(frozen=True)
class RolloutConfig:
    """How episodes are played."""

    tasks: int = key(16, "Tasks in a step.", least=1)
    group_size: int = key(8, "Episodes for each task.", least=1)
    temperature: float = key(1.0, "Temperature of sampling and of every loss on sampled tokens.", above=0)
    max_turns: int = key(20, "Turn cap.", least=1)
    max_tokens: int = key(4096, "Token cap: the longest context, replies included.", least=8)
    max_reply_tokens: int = key(256, "The longest reply.", least=1)
    stop: tuple[str, ...] = key((), "Strings that end a reply, beside the model's stop ids.")
    history_turns: int | None = key(None, "Show only the opening and this many latest turns.", least=1)
    max_observation_chars: int | None = key(None, "Cut the middle out of longer observations.", least=64)
    capped: Literal["keep", "zero", "mask"] = key(
        "keep", "An episode that hits a cap keeps its reward, scores 0, or is left out of training."
    )
    cut_is_capped: bool = key(False, "An episode with a reply cut at `max_reply_tokens` has hit a cap.")
    refills: int = key(0, "Replace flat groups with new tasks, up to this many times (DAPO).", least=0)
    concurrency: int = key(64, "Episodes in play at once on each host.", least=1)
    cache_tokens: int | None = key(
        None, "Size of each sampler replica's cache; unset fits it to the episodes and the memory.", least=8
    )
    lockstep: bool = key(
        True,
        "Take environments' answers in a fixed order. Off takes them as they come, and is not repeatable.",
    )
    answer_delay: int = key(
        2, "In lockstep, the calls of the sampler that go on before an answer is waited for.", least=0
    )
    lag: int = key(
        0, "Play each step's episodes this many steps early, while an update runs.", least=0, most=8
    )
    devices: int = key(0, "Devices of each host that only sample; 0 shares all with the trainer.", least=0)

    @property
    def limits(self) -> dict[str, Any]:
        """The keys that a `Sampler` and `Environments` take."""
        return {name: value for name, value in vars(self).items() if name not in STEP_KEYS}


STEP_KEYS = ("tasks", "group_size", "temperature", "refills", "lag")
"""The `rollout` keys that say what a training step plays, and not how an episode is played."""


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, its schedule, and how a step's episodes become updates."""

    learning_rate: float = key(1e-6, "The method's peak rate. The warm start has its own.", above=0)
    warmup_steps: int = key(0, "Steps over which the rate rises, in each stage.", least=0)
    schedule: Literal["constant", "linear", "cosine"] = key(
        "constant", "How the rate falls toward 0 over a stage's steps."
    )
    b1: float = key(0.9, "Decay of Adam's first moment.", least=0, below=1)
    b2: float = key(0.99, "Decay of Adam's second moment.", least=0, below=1)
    moments: Literal["float32", "bfloat16"] = key(
        "float32", "Type of Adam's two moments. `bfloat16` halves their memory, and rounds them at random."
    )
    weight_decay: float = key(0.0, "Decoupled weight decay.", least=0)
    max_grad_norm: float = key(1.0, "Gradients are clipped to this global norm.", above=0)
    pack_tokens: int = key(2048, "Tokens in a device's micro-batch; a longer episode gets more.", least=64)
    minibatches: int = key(1, "Updates that a step's sampled episodes are split into.", least=1)
    epochs: int = key(1, "Passes over a step's sampled episodes.", least=1)


@dataclasses.dataclass(frozen=True)
class SftConfig:
    """Supervised training, as the method `sft` or as the warm start."""

    data: str | None = key(None, "A file or folder of episodes; unset asks the environment's expert.")
    format: str | None = key(None, "The format of the logs in `data`; unset goes by their shape.")
    batch_size: int = key(16, "Episodes in a step.", least=1)
    error_free: bool = key(False, "Use only episodes in which no action met an error.")
    skill_share: float = key(
        0.0,
        "Share of episodes shown after a skill, so that a small model learns to read one.",
        least=0,
        most=1,
    )
    route_share: float = key(
        0.0,
        "Share of turns that also get a practice copy, which teaches the model to follow a route.",
        least=0,
        most=1,
    )


@dataclasses.dataclass(frozen=True)
class WarmStartConfig:
    """A supervised stage before the method."""

    steps: int = key(0, "Its length; 0 leaves it out.", least=0)
    learning_rate: float = key(1e-5, "Its peak rate.", above=0)


@dataclasses.dataclass(frozen=True)
class GrpoConfig:
    """The policy-gradient term."""

    weight: float | None = key(None, "Its weight; unset is 1, or 0 for `opd` and `opsd`.", least=0)
    advantage: str = key(
        "group_relative", "`group_relative`, `centered`, `leave_one_out` or `module:function`."
    )
    objective: Literal["clip", "gspo", "cispo", "mask"] = key("clip", "How the probability ratio enters.")
    clip_low: float | None = key(None, "Unset is 0.2, 3e-4 for `gspo`, or 0.3 for `mask`.", least=0, most=1)
    clip_high: float | None = key(None, "Unset is 0.28, 4e-4 for `gspo`, or 0.3 for `mask`.", least=0)
    dual_clip: float | None = key(
        None, "The most that the ratio multiplies a negative advantage by.", above=1
    )
    entropy: float = key(0.0, "Weight of an entropy bonus.", least=0)
    invalid_penalty: float = key(
        0.0, "Taken from the reward of a turn that met an error. A group's turns are then compared.", least=0
    )
    constant_denominator: bool = key(
        False, "Divide losses by episodes × `rollout.max_reply_tokens`, not by action tokens (Dr. GRPO)."
    )
    importance_cap: float | None = key(
        None, "Weigh tokens by the trainer's over the sampler's probability, up to this.", above=0
    )
    step_weight: float | None = key(
        None, "Weight ω of the step advantage (GiGPO); unset is 0, or 1 for `decision_grpo`.", least=0
    )
    discount: float = key(0.95, "Discount γ of the step advantage's returns.", least=0, most=1)
    kl: float | None = key(
        None,
        "Weight β of the KL to the stage's first weights; unset is 0, or 0.02 for `decision_grpo`.",
        least=0,
    )


@dataclasses.dataclass(frozen=True)
class TeacherConfig:
    """The teacher of `opd`, `opsd` and `skill_sd`."""

    weight: float | None = key(
        None, "Weight λ of its term; unset is 0.01 if gated, 0.001 for `skill_sd`, else 1.", least=0
    )
    term: Literal["reverse_kl", "gated", "exact_forward_kl", "exact_reverse_kl", "exact_js"] = key(
        "reverse_kl", "How the student is pulled toward it: at the sampled token, or over the vocabulary."
    )
    top_k: int | None = key(None, "In an exact term, all but its likeliest tokens count as one.", least=1)
    model: str | None = key(
        None, "The frozen model of `opd`: a Hugging Face name or folder, or a run folder."
    )
    sync_every: int = key(1, "Steps between copies of the student into the teacher; 0 freezes it.", least=0)
    decay: float | None = key(
        None,
        "Keep it as the student's moving average, in place of such copies; 1 freezes it.",
        least=0,
        most=1,
    )
    probe_every: int = key(0, "Steps between trials of its play with and without hints; 0 never.", least=0)
    acts: bool = key(False, "The teacher plays the episodes in the student's place.")
    max_hint_tokens: int = key(512, "A longer skill or privileged text is cut.", least=1)


@dataclasses.dataclass(frozen=True)
class EndpointConfig:
    """An OpenAI-compatible server."""

    url: str | None = key(None, "Its base address, such as `http://127.0.0.1:8000/v1`.")
    model: str | None = key(None, "The model to ask for.")
    key_variable: str = key("OPENAI_API_KEY", "The environment variable that holds the key.")
    timeout: float = key(120.0, "Seconds that one request may take.", above=0)
    retries: int = key(3, "Further tries after a failed request.", least=0)
    concurrency: int = key(8, "Requests in flight at once.", least=1)


@dataclasses.dataclass(frozen=True)
class SkillsConfig:
    """The skills of `skill_sd`."""

    writer: str = key("builtin", "`builtin`, `local`, `endpoint`, `none` or `module:function`.")
    writer_model: str | None = key(None, "The frozen model of the `local` writer; unset is `model.name`.")
    file: str | None = key(None, "Skills to start with, such as a run's `skills.json`. They never expire.")
    per: Literal["task", "family"] = key("task", "What a skill is kept for.")
    per_group: int = key(1, "Episodes of each group to summarise: the best, the worst, and so on.", least=1)
    pick: Literal["group", "episode"] = key("group", "What a skill is picked for.")
    solved_only: bool = key(False, "Summarise only episodes that succeeded.")
    delay: int = key(1, "Steps after which a skill joins the bank.", least=1)
    deadline: float = key(120.0, "Seconds that this step then waits for late skills.", least=0)
    capacity: int = key(8, "Skills kept for a task or family; the oldest go first.", least=1)
    lift_window: int = key(64, "Latest groups that the lift is pooled over.", least=2)
    in_student_prompt: bool = key(False, "Show the skill to the student in training, with no teacher.")


@dataclasses.dataclass(frozen=True)
class RoutesConfig:
    """What `route_sd`, `route_labels` and `replay` keep of solved episodes."""

    imitation: float = key(1.0, "Weight of what `route_labels` and `replay` imitate.", least=0)
    capacity: int = key(8192, "Turns that are kept. The tasks played longest ago go first.", least=1)
    teacher_sees: Literal["history", "observation"] = key(
        "history", "Beside the route. `observation` needs one that shows the whole state and the goal."
    )


@dataclasses.dataclass(frozen=True)
class DecisionConfig:
    """The chooser of `decision_sft` and `decision_grpo`, and the executor that it saves calls to."""

    executor: str = key("scripted", "`scripted`, `endpoint`, `endpoint:MODEL`, or a local model or run.")
    executor_temperature: float = key(0.0, "Temperature of the executor's sampling.", least=0)
    error_rate: float = key(0.02, "Share of the scripted executor's actions that are wrong.", least=0, most=1)
    finish_reply: str | None = key(None, "The reply that `finish` stands for; unset asks the executor.")
    spans: str | None = key(None, "A regular expression for an argument's options; unset is built in.")
    max_spans: int = key(100, "Latest spans of the state that are offered.", least=0)
    data: str | None = key(None, "A file of decisions to train on; unset collects them in the run.")
    collect: Literal["visited", "demonstrations"] = key(
        "visited", "Record the states that the harness reaches, or only those of gold actions."
    )
    states: int = key(4096, "Decisions that a round of collection records.", least=1)
    rounds: int = key(2, "Rounds of collection, at most. Later ones add the chooser's own states.", least=1)
    round_steps: int = key(100, "Supervised steps between rounds.", least=1)
    collect_temperature: float = key(1.0, "Temperature of the chooser in those rounds.", least=0)
    mistakes: tuple[str, ...] = key((), "Earlier runs, or files of decisions, whose mistakes are replayed.")
    replay_rate: float = key(0.1, "Chance of replaying a known mistake where one fits.", least=0, most=1)
    teacher: str | None = key(
        None, "Gives option probabilities: `endpoint`, `endpoint:MODEL`, a `.jsonl` file, a model or a run."
    )
    gold_weight: float = key(0.3, "Weight α of the gold answer in the mixed target.", least=0, most=1)
    brier_weight: float = key(0.5, "Weight of the Brier term beside the cross-entropy.", least=0)
    batch_size: int = key(64, "Decisions in a supervised step.", least=1)
    shuffle_steps: int = key(0, "Supervised steps over which the shuffled share rises from 0 to 1.", least=0)
    call_penalty: float = key(0.5, "Share of a success's reward that executor calls can take.", least=0)
    call_cap: int = key(10, "Executor calls at which they take all of that share.", least=1)
    error_penalty: float = key(0.2, "Taken from the reward for an irreversible wrong call.", least=0)
    call_price: float = key(0.01, "What the gate counts an executor call as costing.", least=0)
    error_cost: float = key(1.0, "What it counts a wrong decision as costing.", above=0)
    threshold: float | None = key(None, "Defer below this confidence; unset fits it.", least=0, most=1)
    gate_sweep: tuple[float, ...] = key(
        (0.0, 0.8, 0.95, 0.99), "Further thresholds that a trained stage is tested at.", least=0, most=1
    )
    bank: str | None = key(None, "A file of test questions; unset uses those of the executor's own test.")
    bins: int = key(10, "Bins of the calibration error and the reliability diagram.", least=1, most=100)


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """Held-out evaluation."""

    every: int = key(10, "Steps between validations; the last step is validated too.", least=1)
    max_validation_tasks: int = key(64, "Validation tasks to use, at most; 0 switches it off.", least=0)
    validation_temperature: float = key(0.0, "Temperature of validation.", least=0)
    max_test_tasks: int = key(128, "Test tasks to use, at most; 0 switches it off.", least=0)
    task_seed: int | None = key(0, "Samples a split that has more tasks; unset takes the first.", least=0)
    temperatures: tuple[float, ...] = key((0.7, 0.0), "Temperatures of the test.", least=0)
    samples: int = key(1, "Episodes for each task at temperatures above 0.", least=1)
    top_k: int = key(0, "Draw from so many of the likeliest tokens; 0 keeps all.", least=0, below=2**31)
    top_p: float = key(1.0, "Draw from the likeliest tokens that hold this probability.", above=0, most=1)
    min_p: float = key(0.0, "Draw no token below this share of the largest probability.", least=0, most=1)


@dataclasses.dataclass(frozen=True)
class RecordsConfig:
    """What the run folder keeps."""

    checkpoint_every: int = key(10, "Steps between checkpoints.", least=1)
    keep_checkpoints: int = key(2, "Latest checkpoints to keep, beside the best.", least=1)
    keep_episodes: int = key(20, "Latest steps, and validations, whose episodes are kept.", least=0)
    wandb_project: str | None = key(None, "Also log to this Weights & Biases project.")


@dataclasses.dataclass(frozen=True)
class Config:
    """A run."""

    method: str = key(
        "grpo",
        "How the student learns: `sft`, `grpo`, `opd`, `opsd`, `skill_sd`, `route_sd`, `route_labels`, "
        "`replay`, `decision_sft`, `decision_grpo`, or your own `module:Class`.",
    )
    method_kwargs: dict[str, Any] = key({}, "The keys that your own method declares.")
    seed: int = key(0, "All randomness derives from it.", least=0, below=2**31)
    steps: int = key(100, "Steps of the method. Raise it to continue a finished run.", least=0)
    give_up_after: int = key(
        5,
        "Stop after so many steps in a row with no finite update, or most episodes failing; 0 never.",
        least=0,
    )
    losses: tuple[str, ...] = key((), "Further loss terms, each a `module:function`.")
    profile: bool = key(False, "Write a JAX trace of the method's second step to `profile/`.")
    model: ModelConfig = ModelConfig()
    mesh: MeshConfig = MeshConfig()
    env: EnvConfig = EnvConfig()
    rewards: RewardsConfig = RewardsConfig()
    judge: JudgeConfig = JudgeConfig()
    rollout: RolloutConfig = RolloutConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sft: SftConfig = SftConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    grpo: GrpoConfig = GrpoConfig()
    teacher: TeacherConfig = TeacherConfig()
    skills: SkillsConfig = SkillsConfig()
    routes: RoutesConfig = RoutesConfig()
    decision: DecisionConfig = DecisionConfig()
    endpoint: EndpointConfig = EndpointConfig()
    eval: EvalConfig = EvalConfig()
    records: RecordsConfig = RecordsConfig()

    @property
    def decides(self) -> bool:
        """Whether the student picks options, and writes no text."""
        return self.method in ("decision_sft", "decision_grpo")

    @property
    def stage(self) -> str:
        return stage_of(self.method)


def stage_of(method: str) -> str:
    """What a method's stage is called in logs and file names."""
    return method.rpartition(":")[2].lower()
