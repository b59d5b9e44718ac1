"""The limits of the numeric keys. Each lies above anything real, so that only a typing error meets it."""

import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from typing import Annotated, Any

from pydantic import Field

MAX_STEPS, MAX_EPOCHS = 10**12, 10**9
MAX_CLASSES, MAX_PATCHES, MAX_SIDE = 1_000_000, 262_144, 16_384
MAX_DEVICES, MAX_WORKERS = 256, 512

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Steps = Annotated[int, Field(ge=0, le=MAX_STEPS)]
PositiveSteps = Annotated[int, Field(gt=0, le=MAX_STEPS)]
Epochs = Annotated[float, Field(ge=0, le=MAX_EPOCHS)]
Classes = Annotated[int, Field(gt=0, le=MAX_CLASSES)]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
# These take no memory, and an absurd one is the usual way to provoke a NaN. float32 must hold them.
Rate = Annotated[float, Field(ge=0, le=3e38)]
PositiveRate = Annotated[float, Field(gt=0, le=3e38)]

Bounds = tuple[type, float, float]  # int or float, the least and the most

# For the keys that are passed on. The first pattern that fits a key holds for it, or for its items.
MODEL_ARGUMENTS: dict[str, Bounds] = {
    "depth": (int, 1, 2048),
    "depths": (int, 0, 2048),
    "layers": (int, 0, 2048),
    "depth_*only": (int, 0, 2048),
    "num_heads": (int, 1, 1024),
    "embed_dim*": (int, 1, 65_536),
    "img_size": (int, 1, MAX_SIDE),
    "patch_size": (int, 1, 1024),
    "window_size": (int, 0, MAX_SIDE),
    "reg_tokens": (int, 0, 4096),
    "in_chans": (int, 3, 3),  # images are read as RGB
    "mlp_ratio*": (float, 0.01, 64),
    "*drop*rate": (float, 0, 1),
}
OPTIM_ARGUMENTS: dict[str, Bounds] = {
    "betas": (float, 0, 1),
    "beta[123]": (float, 0, 1),
    "momentum": (float, 0, 1),
    "eps": (float, 0, 1),
}
VARIANT_ARGUMENTS: dict[str, Bounds] = {
    "size": (int, 0, MAX_SIDE),
    "grid": (int, 1, 1024),
    "cap": (float, 0, 10**9),
}
_ANY_OTHER_INTEGER = 10**7


def require_within(section: str, arguments: Mapping[str, Any], limits: Mapping[str, Bounds]) -> None:
    """Raises ValueError for the first argument that is past its limits."""
    for key, value in arguments.items():
        bounds = next((bounds for pattern, bounds in limits.items() if fnmatch(key, pattern)), None)
        for item in leaves(value):
            if (wanted := _misfit(item, bounds)) is not None:
                raise ValueError(f"{section}.{key}={value} is not valid: it should be {wanted}")


def leaves(value: Any) -> Iterator[Any]:
    """The value itself, or all that its lists and dicts hold."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif value is not None:
        yield value


def _misfit(value: Any, bounds: Bounds | None) -> str | None:
    """What it should be, if it is not."""
    if bounds is None:
        if isinstance(value, float) and math.isnan(value):
            return "a number"
        is_huge = isinstance(value, int) and abs(value) > _ANY_OTHER_INTEGER
        return f"at most {_ANY_OTHER_INTEGER:,} in size, or be written as a float" if is_huge else None
    kind, least, most = bounds
    if type(value) in (int, kind) and least <= value <= most:
        return None
    return f"{least}" if least == most else f"a {'whole ' * (kind is int)}number from {least:,} to {most:,}"
