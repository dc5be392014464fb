import numpy as np
import pytest


@pytest.fixture(scope="session")
def make_blobs():
    """A factory of overlapping low-rank classes. It returns x, y, queries and their labels."""

    def make(sample_count=3000, dimensions=20, class_count=5, query_count=300, seed=0):
        rng = np.random.default_rng(seed)
        rank = min(dimensions, 10)
        y = rng.integers(class_count, size=sample_count + query_count)
        latent = rng.normal(size=(class_count, rank))[y]
        latent += rng.normal(size=latent.shape)
        x = latent @ rng.normal(size=(rank, dimensions))
        x = (x + 0.1 * rng.normal(size=x.shape)).astype(np.float32)
        return x[:sample_count], y[:sample_count], x[sample_count:], y[sample_count:]

    return make
