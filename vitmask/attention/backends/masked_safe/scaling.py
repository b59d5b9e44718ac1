"""How the fast kernels apply the softmax scale."""

import math


def split_scale(scale: float) -> tuple[float, float]:
    """A factor for the query, and the rest for the scores.

    The first is a power of two: it does not round the query, and keeps the product no larger than the score.
    """
    exact = min(1.0, 2.0 ** (math.frexp(scale)[1] - 1))
    return exact, scale / exact
