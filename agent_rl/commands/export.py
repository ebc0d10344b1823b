"""Usage: agent-rl export --workdir=RUN --out=DIR [--step=best|last|N] [--adapter]

Writes the weights that a run tested as a Hugging Face folder, with the tokenizer, chat template and stop ids.
A decision model's temperature and gate go with it.
"""

import dataclasses
import os
from collections.abc import Sequence

from absl import flags as absl_flags

from agent_rl.errors import UsageError


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_string("workdir", None, "The run folder.", flag_values=flags)
    absl_flags.DEFINE_string("out", None, "A new or empty folder.", flag_values=flags)
    absl_flags.DEFINE_string("step", "best", "The checkpoint: best, last or a step.", flag_values=flags)
    absl_flags.DEFINE_bool("adapter", False, "Write only a LoRA run's adapter, for PEFT.", flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not flags.workdir or not flags.out or arguments:
        raise UsageError("Name a run and a new folder, and no more: agent-rl export --workdir=RUN --out=DIR.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # The accelerators may be training, or be part of a pod.
    from agent_rl.data import storage
    from agent_rl.methods.decisions.chooser import CALIBRATION_FILE, stored_calibration
    from agent_rl.model.export import emptied_on_failure
    from agent_rl.runs import models
    from agent_rl.runs.store import folder
    from agent_rl.runs.store.checkpoints import Checkpoints

    workdir = storage.absolute(flags.workdir)
    if not folder.is_run(workdir):
        raise UsageError(f"{flags.workdir} is no run folder. Name the workdir of agent-rl train.")
    base, mark = folder.read_config(workdir).model.name, Checkpoints(workdir).choose(flags.step)
    model, out = models.load_model(workdir, step=mark.step), storage.absolute(flags.out)
    merged = "lora" in model.variables and not flags.adapter
    model = dataclasses.replace(model, dtype=models.run_dtype(workdir, model.mesh))
    models.export(model, out, adapter=flags.adapter, base=base)
    with emptied_on_failure(out):
        if calibration := stored_calibration(workdir, mark.step):
            storage.write_document(out / CALIBRATION_FILE, vars(calibration))
    print(f"Wrote step {mark.step} of {mark.stage} to {flags.out}")
    if merged:
        print("Load it in float32: bfloat16 can round a merged adapter away. Or export with --adapter.")
    if flags.adapter and folder.is_run(storage.absolute(base)):
        print(f"The adapter's base is the run {base}. Export that too, and load the adapter over it.")
