"""One decoder for every supported family: its variables, their sharding, loading and export."""

from agent_rl.model.architecture import Architecture
from agent_rl.model.decoder import REMAT, capped, forward, output_embedding
from agent_rl.model.export import export
from agent_rl.model.hub import locate, read_architecture
from agent_rl.model.layer import Attend
from agent_rl.model.loading import load_params
from agent_rl.model.pretrained import DTYPES, Model, load_pretrained
from agent_rl.model.products import default_dtype, few_rows_product, matmul, model_jit, product, storage_dtype
from agent_rl.model.settings import NO_WINDOW
from agent_rl.model.sharding import BATCH, check_mesh, device_kind, make_mesh, on_cpu, shardings
from agent_rl.model.softmax import RunningSoftmax
from agent_rl.model.variables import abstract_variables, init_lora, init_params
from agent_rl.model.weights import Variables

__all__ = [
    "BATCH",
    "DTYPES",
    "NO_WINDOW",
    "REMAT",
    "Architecture",
    "Attend",
    "Model",
    "RunningSoftmax",
    "Variables",
    "abstract_variables",
    "capped",
    "check_mesh",
    "default_dtype",
    "export",
    "device_kind",
    "forward",
    "init_lora",
    "init_params",
    "load_params",
    "load_pretrained",
    "locate",
    "make_mesh",
    "matmul",
    "model_jit",
    "on_cpu",
    "output_embedding",
    "product",
    "read_architecture",
    "shardings",
    "storage_dtype",
    "few_rows_product",
]
