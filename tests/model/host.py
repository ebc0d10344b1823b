"""One of two hosts that load a checkpoint, score with it and export it: `host.py PORT INDEX MODEL OUT`."""

import functools
import json
import sys
import tracemalloc

import jax
import numpy as np
from jax._src.lib import _jax

from agent_rl.errors import UsageError
from agent_rl.model import export, load_pretrained, make_mesh, tensors
from tests.model.helpers import IDS, with_lora
from tests.model.plain import plain_logprobs


def main(port, index, folder, out):
    # Gloo would listen on the machine's own address, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = make_mesh(1, 2, 2)
    tensors._READ_BYTES = 2**16
    load_pretrained(folder, mesh=mesh)  # So that imports are not counted below.
    tracemalloc.start()
    model = load_pretrained(folder, mesh=mesh)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = sum(shard.data.nbytes for x in jax.tree.leaves(model.variables) for shard in x.addressable_shards)

    model = with_lora(model)
    with jax.set_mesh(mesh):
        scores = plain_logprobs(model.variables, model.architecture, np.stack([IDS, IDS]))
    export(model, out)
    try:
        export(model, out)
        refusal = None
    except UsageError as error:
        refusal = str(error)
    scores = np.asarray(scores.addressable_data(0))[0].tolist()
    print(json.dumps({"peak": peak, "held": held, "scores": scores, "refusal": refusal}))


if __name__ == "__main__":
    main(*sys.argv[1:])
