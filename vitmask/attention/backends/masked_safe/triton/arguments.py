"""What the host hands to the Triton kernels. A field that is None or a constexpr is known at compile time."""

from typing import Any, NamedTuple


class Matrices(NamedTuple):
    """A matrix for each batch and head. Its rows are unbroken, and a broadcast axis has a stride of 0."""

    data: Any
    batch_stride: int
    head_stride: int
    row_stride: int


class Mask(NamedTuple):
    """The mask, and what survey.py finds in it."""

    entries: Matrices  # 0 and 1 if it is boolean
    columns: int
    survey: Matrices
    key_segment: int  # log2 of the keys that one bit of a query's reach stands for
    query_segment: int
    HAS_ROWS: Any  # False if it is the same for all queries
    HAS_COLUMNS: Any
    IS_BIAS: Any
    LOWEST: Any  # the value that blocks


class Dropout(NamedTuple):
    seeds: Any  # (B, H, 2), contiguous
    threshold: int
    rescale: float


class Attention(NamedTuple):
    """One call. A *logit* is a score divided by `logit_scale`, which is applied inside the exponential."""

    query: Matrices
    key: Matrices
    value: Matrices
    mask: Any
    dropout: Any
    heads: int
    queries: int
    keys: int
    exact_scale: float  # a signed power of two, for one side of the product
    logit_scale: float  # the rest of the scale, which is positive
    WIDTH: Any
    VALUE_WIDTH: Any
    IS_CAUSAL: Any
