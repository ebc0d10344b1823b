"""The sampler: token ids in, token ids and their log-probabilities out."""

from agent_rl.sampling.engine import Engine
from agent_rl.sampling.requests import Meanwhile, Request, Sample, SampleFuture

__all__ = ["Meanwhile", "Request", "Sample", "SampleFuture", "Engine"]
