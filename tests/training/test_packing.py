import numpy as np
import pytest

from agent_rl import make_batch
from agent_rl.learning import packing
from tests.training.trees import plain_rows, random_episodes


@pytest.mark.parametrize("seed", range(25))
def test_each_action_token_is_packed_once_below_exactly_its_context(seed):
    episodes = random_episodes(seed, groups=1 + seed % 3)
    batch, (rows, masks) = make_batch([episodes]), plain_rows(episodes)
    expected = [rows[row, : column + 2].tolist() for row, column in np.argwhere(masks)]
    found = {}
    for packed in packing.pack(batch.segments(range(len(episodes))), 1 + seed % 2, 64 << seed % 4):
        pack = packed.pack
        for row, entry in np.argwhere(packed.origins >= 0):
            target = pack.entries[row, entry]
            node = pack.targets.nodes[row, target]
            path = np.flatnonzero(pack.tree.ends[row, : node + 1] > node)
            assert pack.tree.positions[row, path].tolist() == list(range(len(path)))
            assert packed.origins[row, entry] not in found
            found[packed.origins[row, entry]] = [*pack.tokens[row, path], pack.targets.tokens[row, target]]
    assert [found[index] for index in range(batch.length)] == expected


@pytest.mark.parametrize("seed", range(5))
def test_no_prefix_is_computed_twice(seed):
    episodes = random_episodes(seed)
    segments = make_batch([episodes]).segments(range(len(episodes)))
    (packed,) = packing.pack(segments, 1, 1024)
    prefixes = {tuple(segment.ids[:end]) for segment in segments for end in range(1, len(segment.ids))}
    assert packed.tokens == len(prefixes)


def test_many_identical_siblings_spill_into_another_pack():
    segments = [packing.Segment(np.arange(60, dtype=np.int32), np.arange(1, 60), 59 * n) for n in range(9)]
    origins = np.concatenate([packed.origins.ravel() for packed in packing.pack(segments, 1, 64)])
    assert sorted(origins[origins >= 0]) == list(range(9 * 59))


@pytest.mark.parametrize("rows", [1, 8])
def test_rows_of_long_episodes_are_nine_tenths_full(rows):
    random, segments = np.random.default_rng(0), []
    for number in range(128):
        own = random.integers(1000, size=random.integers(7200, 15200))
        ids = np.append(np.full(800, number // 8), own).astype(np.int32)
        segments.append(packing.Segment(ids, np.array([len(ids) - 1]), number))
    packs = list(packing.pack(segments, rows, 16384))
    assert sorted(np.concatenate([one.origins[one.origins >= 0] for one in packs])) == list(range(128))
    assert sum(one.tokens for one in packs) > 0.9 * sum(one.pack.tokens.size for one in packs)
