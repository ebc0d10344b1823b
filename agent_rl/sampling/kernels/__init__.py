"""Ways to attend over the pages of the cache. `choice.py` says which serves where.

The TPU kernels that ship with JAX want every page full but the last, a window that is known when compiling,
and all of a query's keys in one call. Here contexts fork inside pages, layers with different windows share a
loop, and siblings read their common pages together. So each kernel is a short one of our own.
"""
