"""The bookkeeping of the sampling benchmark."""

import pytest

from agent_rl.model import abstract_variables, make_mesh, read_architecture
from agent_rl.planning.topology import describe
from agent_rl.sampling.memory import device_bytes
from benchmarks.sampling import hlo
from benchmarks.sampling.__main__ import MODEL, compiled_costs
from benchmarks.sampling.estimate import waits
from benchmarks.sampling.play import Answer, Decode, DryEngine, Record, Workload
from tests.training.trees import ARCH, mesh_of

HLO = """
%sliced (p0: bf16[3,10,10], p1: s32[]) -> f32[10] {
  %p0 = bf16[3,10,10]{2,1,0} parameter(0)
  %p1 = s32[] parameter(1)
  %part = bf16[1,10,10]{2,1,0} dynamic-slice(%p0, %p1, %p1, %p1), dynamic_slice_sizes={1,10,10}
  ROOT %sum = f32[10]{0} reduce(%part), dimensions={0,1}
}

%written (p0: bf16[500], p1: s32[2], p2: bf16[2]) -> bf16[500] {
  %p0 = bf16[500]{0} parameter(0)
  %p1 = s32[2]{0} parameter(1)
  %p2 = bf16[2]{0} parameter(2)
  ROOT %new = bf16[500]{0} scatter(%p0, %p1, %p2), to_apply=%second
}

%layer (state: (s32[], bf16[3,10,10], bf16[500], s32[2], bf16[2])) -> (s32[]) {
  %i = s32[] get-tuple-element(%state), index=0
  %weights = bf16[3,10,10]{2,1,0} get-tuple-element(%state), index=1
  %cache = bf16[500]{0} get-tuple-element(%state), index=2
  %slots = s32[2]{0} get-tuple-element(%state), index=3
  %keys = bf16[2]{0} get-tuple-element(%state), index=4
  %q = f32[10]{0} fusion(%weights, %i), kind=kLoop, calls=%sliced
  %after = bf16[500]{0} fusion(%cache, %slots, %keys), kind=kInput, calls=%written
  %product = (f32[10]{0}, s8[4096]{0}) custom-call(%q), custom_call_target="__cublas$lt$matmul"
  ROOT %out = (f32[10]{0}, /*index=1*/f32[1]{0}) custom-call(%q, %after), custom_call_target="mosaic_gpu_v2"
}

%test (go: pred[]) -> pred[] {
  %go = pred[] parameter(0)
  ROOT %stop = pred[] not(%go)
}

%step (x: s32[]) -> s32[] {
  ROOT %layers = (s32[]) while(%x), body=%layer, backend_config={"known_trip_count":{"n":"3"}}
}

ENTRY %main (x: s32[]) -> s32[] {
  ROOT %steps = (s32[]) while(%x), condition=%test, body=%step
}
"""


def test_the_hlo_is_counted_by_what_each_kernel_touches():
    layer = (200 + 4 + 40) + (8 + 4 + 4) + (40 + 40) + (40 + 44)
    assert hlo.Program(HLO, 1000).cost == {"kernels": 13, "bytes": 3 * layer + 2, "loop_tests": 1}


def test_the_device_waits_only_for_what_its_calls_do_not_cover():
    answers = [Answer(0, 1, True), Answer(0, 1, True), Answer(1, 3, True), Answer(3, 3, False)]
    assert waits(Record(answers=answers), [0.25, 0.5, 0.75], 1.0) == ([0.75], [1.0])


def test_the_dry_engine_counts_what_two_siblings_need_and_read():
    """One reply of 3 tokens each after a prompt of 300, of which two whole pages of 128 are read together."""
    work = Workload(2, 2, 300, (3, 3), 5, (1, 2), 8, 2048)
    record = DryEngine(ARCH, mesh_of(), "float32", (0, 1), work.max_tokens, 2).play(work, 2)
    needed = 3 * 299 + 2 * (1 + 2 + 3)
    assert record.of(Decode) == [Decode(rows=4, steps=3, live=6, read=3 * (2 + 1 + 2) * 128, needed=needed)]
    assert record.new_tokens == 300 and record.fewest_keys == pytest.approx(needed, abs=3)


def test_decoding_compiled_for_gpus_copies_no_weights():
    pytest.importorskip("jax_cuda13_plugin", reason="it needs the extra plan-gpu: make test-gpu-compiler")
    mesh, arch = make_mesh(1, 1, 1, describe("h100:1").devices), read_architecture(MODEL)
    variables = abstract_variables(arch, "bfloat16", mesh, "sampling")
    engine = DryEngine(arch, mesh, "bfloat16", (0, 1), 2048, 32)
    record = Record([Decode(rows=32, steps=1, live=32, read=0, needed=0)])
    assert 1 < compiled_costs(engine, variables, record)[0]["bytes"] / device_bytes(variables) < 1.3
