"""The backends by name, and loading one with its options."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from vitmask.attention import flex, masked_safe, reference, sdpa, swap_attention, variants
from vitmask.attention.adapter import Adapter, is_class, name_of, signature_of, unwrapped
from vitmask.attention.call import Backend
from vitmask.attention.sites import select_sites
from vitmask.errors import AttentionError
from vitmask.targets import locate

# `control` differs from `sdpa` in its initial weights, not in its attention.
SOFTMAX: dict[str, Backend] = {
    "sdpa": sdpa,
    "control": sdpa,
    "reference": reference,
    "masked_safe": masked_safe,
}
BUILT_IN: dict[str, Any] = SOFTMAX | {
    "differential": variants.Differential,
    "gated": variants.Gated,
    "sinks": variants.Sinks,
    "relative_bias": variants.RelativeBias,
    "window": variants.Window,
    "sigmoid": variants.Sigmoid,
    "softcap": variants.Softcap,
    "linear": variants.Linear,
    "flex": flex,
}


@dataclass(frozen=True)
class Attention:
    """A backend with its options bound, where it goes, and what it is judged against."""

    backend: Backend
    sites: list[int | str] | None
    variant: bool
    reference: Backend | None

    def put_into(self, model: nn.Module) -> list[str]:
        """Swap the backend into its sites, and `sdpa` into the others. Returns the backend's sites."""
        chosen, found = select_sites(model, self.sites)
        if others := [name for name in found if name not in chosen]:
            swap_attention(model, sdpa, sites=others)
        swap_attention(model, self.backend, sites=chosen, variant=self.variant, reference=self.reference)
        return chosen


def load_attention(name: str, address: str | None, options: Mapping[str, Any]) -> Attention:
    """The built-in backend `name`, or the user's at `address`. `options` are the other `attention` keys."""
    backend = BUILT_IN[name] if address is None else locate(address, "attention.fn")
    options = dict(options)
    sites, variant, right = (options.pop(key, None) for key in ("sites", "variant", "reference"))
    if not isinstance(variant, bool | None):
        raise AttentionError(f"attention.variant={variant} is not valid: it is true or false.")
    if name in SOFTMAX:  # so that one sweep can hold these and a variant
        variant = right = None
    if name == "flex":
        modifiers = options.keys() & {"score_mod", "mask_mod"}
        options |= {key: locate(str(options[key]), f"attention.{key}") for key in modifiers}
    if right is not None:
        right = locate(str(right), "attention.reference")
        right = _bound(right, {key: value for key, value in options.items() if key in _option_names(right)})
    backend = _bound(backend, options)
    if not is_class(backend):
        Adapter(backend)  # raises now, not mid-run, if the signature cannot work
    return Attention(backend, sites if isinstance(sites, list | None) else [sites], bool(variant), right)


def _option_names(backend: Backend) -> set[str]:
    with suppress(ValueError):  # a builtin has no signature
        return set(signature_of(backend).parameters)
    return set()


def _bound(backend: Backend, options: dict[str, Any]) -> Backend:
    if not options:
        return backend
    try:
        if unwrapped(backend).__init__ is nn.Module.__init__:
            raise TypeError(f"takes no argument '{next(iter(options))}'")
        signature_of(backend).bind_partial(**options)
    except TypeError as error:
        raise AttentionError(
            f"The attention config does not fit {name_of(backend)}(): it {error}. "
            "Remove that key, or add the argument to the function or to the class's __init__."
        ) from None
    return functools.partial(backend, **options)
