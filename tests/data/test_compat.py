"""The private names of torch and Pillow that vitmask/data/_compat.py uses."""

import io
import multiprocessing

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

from tests.datasets import png16
from vitmask.data._compat import all_sixteen_bits, has_sixteen_bit_colour, stop_workers


def test_shutdown_workers_ends_a_loaders_processes():
    before = set(multiprocessing.active_children())
    batches = iter(DataLoader(range(3), num_workers=1, persistent_workers=True))
    (worker,) = set(multiprocessing.active_children()) - before
    stop_workers(batches)
    assert not worker.is_alive()


def test_a_tile_names_its_raw_mode_and_can_be_given_another():
    values = np.random.default_rng(0).integers(0, 65536, (5, 7, 3))
    image = Image.open(io.BytesIO(content := png16(values)))
    assert has_sixteen_bit_colour(image)
    assert np.array_equal(all_sixteen_bits(image, content), values)
