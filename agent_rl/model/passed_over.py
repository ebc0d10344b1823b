"""The parts of a checkpoint that training does not use, but that an export needs to load as before."""

import safetensors.numpy
from etils import epath

from agent_rl.model.hub import PROCESSOR_FILES, read_architecture
from agent_rl.model.naming import is_passed_over, stays_wrapped
from agent_rl.model.settings import is_wrapped
from agent_rl.model.tensors import Tensor, find_tensors, read_header, read_json, weight_files

_FILE = "passed_over.safetensors"


def tensors(folder: epath.Path) -> dict[str, Tensor]:
    """Those of a checkpoint, or those that `keep` has put into a folder without weights."""
    if (folder / _FILE).exists():
        return read_header(folder / _FILE)
    config = read_json(folder / "config.json")
    if not stays_wrapped(config) and (is_wrapped(config) or not (folder / weight_files(folder)[0]).exists()):
        return {}
    arch = read_architecture(folder)
    return {name: tensor for name, tensor in find_tensors(folder).items() if is_passed_over(name, arch)}


def copy_processor(source: epath.Path, target: epath.Path) -> None:
    for name in PROCESSOR_FILES if stays_wrapped(read_json(source / "config.json")) else ():
        if (source / name).exists():
            (target / name).write_bytes((source / name).read_bytes())


def keep(source: epath.Path, target: epath.Path) -> None:
    """Copies them to a run's description of its model, so that its export does not need the original."""
    copy_processor(source, target)
    if (found := tensors(source)) or stays_wrapped(read_json(source / "config.json")):
        arrays = {name: tensor.read() for name, tensor in found.items()}
        (target / _FILE).write_bytes(safetensors.numpy.save(arrays))
