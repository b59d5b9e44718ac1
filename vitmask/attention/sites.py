"""Find the modules of a model that compute attention, by reading what their `forward` refers to."""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

from torch import nn

from vitmask.attention.parameters import BACKEND, is_in_backend
from vitmask.errors import AttentionError

# Hugging Face modules look their attention function up in a registry.
_LEADS_TO_SDPA = {"scaled_dot_product_attention", "multi_head_attention_forward", "ALL_ATTENTION_FUNCTIONS"}
_CALL_DEPTH = 4


def find_sites(model: nn.Module) -> list[str]:
    """Names of the modules that call SDPA. Attention that is computed some other way is an error."""
    modules = {name: module for name, module in model.named_modules() if not is_in_backend(name)}
    mentions = {name: _names_reached_from_forward(module) for name, module in modules.items()}
    sites = [name for name in modules if mentions[name] & _LEADS_TO_SDPA]
    by_hand = [
        f"{name or 'the model itself'} ({type(module).__name__})"
        for name, module in modules.items()
        if re.search("Attention|Attn", type(module).__name__)
        and mentions[name] & {"softmax", "Softmax"}
        and not any(contains(name, site) for site in sites)
    ]
    if by_hand or not sites:
        cause = (
            f"{by_hand[0]} computes its attention by hand, so no backend can reach it"
            if by_hand
            else "none of its modules calls torch's scaled_dot_product_attention"
        )
        raise AttentionError(
            f"Cannot swap the attention of {type(model).__name__}: {cause}. Use a model whose attention "
            "calls that function, such as timm's ViTs, or name the modules that do with "
            "swap_attention(model, fn, sites=[...])."
        )
    return sites


def contains(outer: str, inner: str) -> bool:
    """Whether the module named `inner` is `outer` or lies inside it."""
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _names_reached_from_forward(module: nn.Module) -> set[str]:
    if isinstance(module, nn.MultiheadAttention):
        return {"multi_head_attention_forward"}
    names: set[str] = set()
    seen: set[int] = set()
    frontier: list[object] = [type(module).forward]
    for _ in range(_CALL_DEPTH):
        callees, frontier = frontier, []
        for callee in map(_plain_function, callees):
            if id(callee) in seen:
                continue
            seen.add(id(callee))
            if isinstance(callee, nn.Softmax):
                names.add("softmax")
            elif inspect.isroutine(callee):
                names.add(getattr(callee, "__name__", ""))
            if isinstance(callee, FunctionType) and not (callee.__module__ or "").startswith("torch."):
                mentioned = set(_names_in(callee.__code__))
                names |= mentioned
                frontier.extend(_referents(callee, mentioned, module))
    return names


def _plain_function(callee: object) -> object:
    while isinstance(callee, functools.partial):
        callee = callee.func
    callee = getattr(callee, "__func__", callee)
    return inspect.unwrap(callee) if isinstance(callee, FunctionType) else callee


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _referents(function: FunctionType, names: set[str], module: nn.Module) -> Iterator[object]:
    """Whatever those names could stand for: globals, closures, methods, and methods of children."""
    closure = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    in_scope = [function.__globals__[name] for name in names if name in function.__globals__]
    in_scope += closure.values()
    yield from in_scope
    namespaces: list[Mapping[str, object]] = [vars(item) for item in in_scope if isinstance(item, ModuleType)]
    namespaces += [dict(module.named_children()), *(vars(base) for base in type(module).__mro__)]
    for namespace in namespaces:
        yield from (namespace[name] for name in names if name in namespace)
    for owner in (module, *(child for name, child in module.named_children() if name != BACKEND)):
        yield from (inspect.getattr_static(owner, name, None) for name in names - {"forward"})
