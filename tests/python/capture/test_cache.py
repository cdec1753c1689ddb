"""What is kept between calls stays bounded."""

import gc
import random

import psutil
import pytest
import torch

import stretto
from stretto.loading.seeded import build_unet
from support import assert_all_native, recordings

pytestmark = pytest.mark.usefixtures("no_grad")


def memory():
    gc.collect()
    return psutil.Process().memory_info().rss, len(gc.get_objects())


@pytest.mark.slow
def test_200_calls_at_random_sizes_keep_memory_flat():
    unet, text = stretto.compile(build_unet()), torch.randn(1, 7, 32)
    sizes = random.Random(0).sample([(h, w) for h in range(4, 32) for w in range(4, 32)], 200)
    readings = []
    for half in ([(32, 32), *sizes[:100]], sizes[100:]):  # the first fills the caches and the arena
        for size in half:
            unet(torch.randn(1, 4, *size), 500, text)
        readings.append(memory())
    assert recordings(unet) == 201
    assert_all_native(unet)
    (resident, objects), (resident_later, objects_later) = readings
    print(f"{resident_later - resident:,} more bytes and {objects_later - objects:,} more objects")
    # One recording of this model takes about 1 MB and 1,800 objects.
    assert resident_later - resident < 10e6
    assert objects_later - objects < 1000
