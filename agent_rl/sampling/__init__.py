"""The sampler: token ids in, token ids and their log-probabilities out."""

from agent_rl.sampling.engine import Engine
from agent_rl.sampling.requests import Request, Sample, SampleFuture

__all__ = ["Request", "Sample", "SampleFuture", "Engine"]
