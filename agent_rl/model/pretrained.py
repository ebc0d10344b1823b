"""A model that is ready to run."""

import dataclasses
import functools

import jax
from etils import epath
from jax.sharding import Mesh

from agent_rl.chat import Chat
from agent_rl.errors import UsageError, unknown
from agent_rl.model.architecture import Architecture
from agent_rl.model.hub import locate, read_architecture
from agent_rl.model.loading import load_params
from agent_rl.model.sharding import make_mesh
from agent_rl.model.weights import Variables

DTYPES = ("float32", "bfloat16")


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A model's weights on a mesh, its compute type, and the folder of its config and tokenizer."""

    architecture: Architecture
    variables: Variables = dataclasses.field(repr=False)
    mesh: Mesh
    dtype: str
    folder: epath.Path
    version: int | None = None
    """How many updates, or in a run how many steps, made these weights. None outside training."""
    changing: tuple[str, ...] = ()
    """The parts of `variables` whose memory the next update takes over."""
    own_chat: Chat | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def chat(self) -> Chat:
        return self.own_chat or Chat.load(self.folder)

    def check_alive(self) -> None:
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(self.variables)):
            raise UsageError(
                "An update has taken over the memory of these weights. Use the state that update returned, "
                "or keep older weights with state.snapshot()."
            )


def load_pretrained(
    name_or_folder: epath.PathLike, dtype: str = "float32", mesh: Mesh | None = None
) -> Model:
    """Loads a model with its matrices stored in `dtype`, on one device unless there is a mesh."""
    if dtype not in DTYPES:
        raise unknown("dtype", str(dtype), DTYPES)
    if mesh is None:
        mesh = make_mesh(1, 1, 1, jax.local_devices()[:1])
    folder = locate(name_or_folder)
    arch = read_architecture(folder)
    return Model(arch, {"params": load_params(folder, arch, mesh, dtype)}, mesh, dtype, folder)
