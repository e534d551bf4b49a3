import numpy as np
import pytest

from tests.engine.samples import random_batch
from uzaleat.batch import UNSCORED
from uzaleat.training.cluster.replica import pack, shards, unpack


@pytest.mark.parametrize("seed", range(20))
def test_shards_cover_the_batch_once_and_cross_the_network_whole(seed):
    random = np.random.default_rng(seed)
    batch = random_batch(random.integers(1, 30, size=random.integers(1, 12)).tolist())
    batch.inputs[0], batch.targets[-1] = 2**24, UNSCORED
    count = int(random.integers(1, 7))
    parts = [(unpack(pack(shard)), whole) for shard, whole in shards(batch, count)]
    assert len(parts) == count and len(parts[0][0].inputs)
    for name in ("inputs", "targets"):
        assert np.concatenate([getattr(shard, name) for shard, _ in parts]).tolist() == getattr(batch, name).tolist()
    assert {int(bound) + whole.first for shard, whole in parts for bound in shard.bounds} == set(batch.bounds.tolist())


def test_rows_of_one_length_are_shared_evenly():
    assert [len(shard.inputs) for shard, _ in shards(random_batch([16] * 8), 4)] == [32] * 4
