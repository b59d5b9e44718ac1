"""The built-in backends' names, and reading a stack such as `rope+path/file.py:Name`. It imports no torch."""

import difflib
import os
import re

from vitmask.targets import is_address

SOFTMAX_BACKENDS = ("sdpa", "reference", "masked_safe", "control")
VARIANTS = (
    *("differential", "gated", "sinks", "relative_bias", "window", "sigmoid", "softcap", "linear"),
    *("rope", "qk_norm", "value_residual"),
)
NAMES = (*SOFTMAX_BACKENDS, *VARIANTS, "flex", "stock", "custom")
MODIFIERS = ("score_mod", "mask_mod")  # flex's options that are addresses
RESERVED = ("sites", "variant", "reference")  # keys that do not go to the backend

_STANDS_ALONE = {
    "control": "it is sdpa from other first weights",
    "stock": "it swaps nothing",
    "custom": "write the address in its place, as in rope+path/file.py:Name",
}
_FILE_ADDRESS = re.compile(r"(.*?\.py):[^+]*")


def split_stack(text: str) -> list[str]:
    """The names and addresses in `rope+path/file.py:Name`, from the outside in. A path may hold a `+`."""
    first, plus, rest = text.partition("+")
    if plus and (address := _FILE_ADDRESS.match(text)):
        is_name = first in (*NAMES, "reference_upcast") or (is_address(first) and "/" not in first)
        # Where no such file exists, the reading that makes sense gives the better error.
        if _exists(address[1]) or not (is_name or (first.isidentifier() and _exists(rest))):
            first, (_, plus, rest) = address[0], text[address.end() :].partition("+")
    return [first, *split_stack(rest)] if plus else [first]


def _exists(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text.partition(".py:")[0].removesuffix(".py") + ".py"))


def wrong_member(members: list[str]) -> str | None:
    """Why these cannot be a backend, as far as their names tell. None if they can."""
    for member in members:
        if len(members) > 1 and member in _STANDS_ALONE:
            return f"{member} cannot be part of a stack: {_STANDS_ALONE[member]}."
        if member not in NAMES and not is_address(member):
            close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(member, NAMES, 1))
            return (
                f"'{member}' is no backend.{close} The built-in ones are {', '.join(sorted(NAMES))}. An "
                "option is a key of its own, such as attention.size=5."
            )
    return None
