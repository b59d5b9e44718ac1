"""`ImageMaps`: where a run's attention looks in one image, as plain arrays."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SiteMaps:
    """One layer's heads."""

    weights: np.ndarray  # (heads, rows, columns): the query's weight on each patch
    query: tuple[int, int] | None  # its row and column; None for the class token
    distance: np.ndarray  # (heads,): the mean attention distance over all patches, in pixels
    entropy: np.ndarray  # (heads,), in nats


@dataclass(frozen=True)
class ImageMaps:
    """Every layer that has weights to show."""

    name: str
    pixels: np.ndarray  # (H, W, 3), as the model saw it before normalising
    sites: dict[str, SiteMaps]
