"""The sampler: token ids in, token ids and their log-probabilities out."""

from agent_rl.sampling.sampler import Request, Sample, SampleFuture, Sampler

__all__ = ["Request", "Sample", "SampleFuture", "Sampler"]
