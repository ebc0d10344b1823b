"""Saves and restores the state of a loop of your own."""

import dataclasses

import jax
from etils import epath

from agent_rl import hosts
from agent_rl.data import storage
from agent_rl.errors import UsageError
from agent_rl.learning.state import State, trainable, with_weights
from agent_rl.runs.store import folder as run_folder
from agent_rl.runs.store.checkpoints import CheckpointId, Checkpoints


def save(state: State, folder: epath.PathLike, keep: int = 2) -> None:
    """Adds the trained weights and the optimiser's state to `folder`, which keeps the latest `keep`."""
    state.model.check_alive()
    checkpoints, place = _checkpoints(folder), CheckpointId("state", state.version)
    if later := [mark.step for mark in checkpoints.marks() if mark.step >= place.step]:
        raise UsageError(f"{folder} holds version {later[-1]} already. Restore that, or name a new folder.")
    checkpoints.save(place, _arrays(state), {"best": None})
    hosts.on_first(lambda: checkpoints.prune(max(1, keep)))


def restore(state: State, folder: epath.PathLike) -> State:
    """The latest state in `folder`. `state` is a new one of the same model and optimiser, on any mesh."""
    checkpoints = _checkpoints(folder)
    if not (marks := checkpoints.marks()):
        raise UsageError(f"{folder} holds no saved state.")
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), _arrays(state))
    arrays = checkpoints.restore(marks[-1], like)["state"]
    moments = jax.tree.unflatten(jax.tree.structure(state.optimizer_state), arrays.get("optimizer", []))
    model = with_weights(state.model, arrays["trainable"], version=marks[-1].step)
    return dataclasses.replace(state, model=model, optimizer_state=moments)


def _checkpoints(folder: epath.PathLike) -> Checkpoints:
    if run_folder.is_run(path := storage.absolute(folder)):
        raise UsageError(f"{folder} is a run folder. load_model reads that; a state needs one of its own.")
    return Checkpoints(path)


def _arrays(state: State) -> dict:
    moments = jax.tree.leaves(state.optimizer_state)
    return {"state": {"trainable": trainable(state.model)} | ({"optimizer": moments} if moments else {})}
