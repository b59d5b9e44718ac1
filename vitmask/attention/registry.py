"""The backends by name, and loading one, or a stack of them, with its options."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from vitmask.attention import flex, masked_safe, reference, sdpa, swap_attention, variants
from vitmask.attention.adapter import Adapter, can_wrap, is_class, name_of, signature_of, unwrapped
from vitmask.attention.call import Backend
from vitmask.attention.sites import calls_sdpa, select_sites
from vitmask.backend_names import MODIFIERS, RESERVED, split_stack, wrong_member
from vitmask.errors import AttentionError
from vitmask.targets import is_address, locate

# `control` differs from `sdpa` in its initial weights, not in its attention. `stock` is never swapped in.
SOFTMAX: dict[str, Backend] = {
    "sdpa": sdpa,
    "control": sdpa,
    "stock": sdpa,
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
    "rope": variants.Rope,
    "qk_norm": variants.QKNorm,
    "value_residual": variants.ValueResidual,
    "flex": flex,
}


@dataclass(frozen=True)
class Attention:
    """A backend with its options bound, where it goes, and what it is judged against."""

    backend: Backend
    sites: list[int | str] | None
    variant: bool
    reference: Backend | None
    is_stock: bool = False  # the model keeps its own attention

    def put_into(self, model: nn.Module) -> list[str]:
        """Swap the backend into its sites, and `sdpa` into the others that call SDPA. Returns the former."""
        if self.is_stock:
            return []
        chosen, found = select_sites(model, self.sites)
        if others := [name for name in found if name not in chosen and calls_sdpa(model.get_submodule(name))]:
            swap_attention(model, sdpa, sites=others)
        swap_attention(model, self.backend, sites=chosen, variant=self.variant, reference=self.reference)
        return chosen


def load_attention(
    name: str, address: str | None, options: Mapping[str, Any], own: Sequence[Backend] | None = None
) -> Attention:
    """The built-in backend `name`, or the user's at `address`. Either may be a stack, such as `rope+gated`.

    Args:
        name: It never runs code of the user's.
        address: The key `attention.fn`.
        options: The other `attention` keys.
        own: What stands for the addresses in `address`, in their order. Those are then not imported.
    """
    members = split_stack(address or name)
    addresses = [member for member in members if address and (len(members) == 1 or is_address(member))]
    if own is None:
        own = [locate(member, "attention.fn") for member in addresses]
    elif len(own) != len(addresses):
        raise AttentionError(
            f"{address or name} has {len(addresses)} member(s) of your own, and {len(own)} were given. Give "
            "one for each, in that order."
        )
    given = iter(own)
    backends = [next(given) if member in addresses else _built_in(member) for member in members]
    options = dict(options)
    sites, variant, right = (options.pop(key, None) for key in RESERVED)
    if not isinstance(variant, bool | None):
        raise AttentionError(f"attention.variant={variant} is not valid: it is true or false.")
    if name in SOFTMAX:  # so that one sweep can hold these and a variant
        variant = right = None
    if "flex" in members:
        modifiers = options.keys() & MODIFIERS
        options |= {key: locate(str(options[key]), f"attention.{key}") for key in modifiers}
    if right is not None:
        right = locate(str(right), "attention.reference")
        right = _bound(right, _named_by(right, options))
    backend = _stacked(members, backends, options) if len(members) > 1 else _bound(backends[0], options)
    if not is_class(backend):
        Adapter(backend)  # raises now, not mid-run, if the signature cannot work
    sites = sites if isinstance(sites, list | None) else [sites]
    return Attention(backend, sites, bool(variant), right, is_stock=name == "stock")


def _built_in(name: str) -> Backend:
    if name not in BUILT_IN:
        raise AttentionError(wrong_member([name]) or f"{name} is no built-in backend.")
    return BUILT_IN[name]


def _stacked(members: list[str], backends: list[Backend], options: dict[str, Any]) -> Backend:
    """Each backend inside the one before it, and with those of the options that it names."""
    for member, backend, wrapped in zip(members, backends, members[1:], strict=False):
        if not can_wrap(backend):
            how = "" if member in BUILT_IN else ", or make it a class with def __init__(self, site, inner)"
            raise AttentionError(f"{member} cannot wrap {wrapped}: it takes no `inner`. Put it last{how}.")
    shares = [_named_by(backend, options) for backend in backends]
    if strays := sorted(options.keys() - {key for share in shares for key in share}):
        raise AttentionError(
            f"No member of {'+'.join(members)} takes attention.{strays[0]}. Remove that key, or name it in "
            "the signature of the function or of the class's __init__."
        )
    inside_out = reversed(list(map(_bound, backends, shares)))
    return functools.reduce(lambda inner, outer: functools.partial(outer, inner=inner), inside_out)


def _named_by(backend: Backend, options: dict[str, Any]) -> dict[str, Any]:
    with suppress(ValueError):  # a builtin has no signature
        return {key: value for key, value in options.items() if key in signature_of(backend).parameters}
    return {}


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
