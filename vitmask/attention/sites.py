"""Find the modules of a model that compute attention, by reading what their `forward` refers to."""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

from torch import nn

from vitmask.attention.parameters import BACKEND, is_in_backend
from vitmask.errors import AttentionError

# Hugging Face modules look their attention function up in a registry.
_LEADS_TO_SDPA = {"scaled_dot_product_attention", "multi_head_attention_forward", "ALL_ATTENTION_FUNCTIONS"}
_PRODUCTS = ("@", "matmul", "bmm", "baddbmm", "mm", "einsum", "tensordot")
_CALL_DEPTH = 4


def find_sites(model: nn.Module, *, allow_by_hand: bool = False) -> list[str]:
    """Names of the modules that call SDPA. Attention that is computed by hand is an error, unless allowed."""
    modules = {name: module for name, module in model.named_modules() if not is_in_backend(name)}
    mentions = {name: _names_reached_from_forward(module) for name, module in modules.items()}
    sites = [name for name in modules if mentions[name].keys() & _LEADS_TO_SDPA]
    by_hand = [name for name in modules if name not in sites and _is_attention(mentions[name])]
    if sites and (allow_by_hand or not by_hand):
        return sites
    cause = "none of its modules calls torch's scaled_dot_product_attention"
    remedy = "name the modules that do with swap_attention(model, fn, sites=[...])"
    if by_hand:
        first = f"{by_hand[0] or 'the model itself'} ({type(modules[by_hand[0]]).__name__})"
        others = f", as do {len(by_hand) - 1} more modules" if len(by_hand) > 1 else ""
        cause = f"{first} computes its attention by hand{others}, so no backend can reach it"
    if sites:
        remedy = f'swap only the {len(sites)} that do, with sites=["*"] or \'attention.sites=["*"]\''
    raise AttentionError(
        f"Cannot swap the attention of {type(model).__name__}: {cause}. Use a model whose attention modules "
        f"all call scaled_dot_product_attention, such as timm's ViTs, or {remedy}."
    )


def contains(outer: str, inner: str) -> bool:
    """Whether the module named `inner` is `outer` or lies inside it."""
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _is_attention(mentions: Counter[str]) -> bool:
    """A softmax and two matrix products, for scores and values. A classifier or a router has fewer."""
    return (
        any("softmax" in name.lower() for name in mentions) and sum(mentions[name] for name in _PRODUCTS) >= 2
    )


def _names_reached_from_forward(module: nn.Module) -> Counter[str]:
    """Each name, and `@`, with the number of places that use it."""
    if isinstance(module, nn.MultiheadAttention):
        return Counter(["multi_head_attention_forward"])
    names: Counter[str] = Counter()
    seen: set[int] = set()
    frontier: list[object] = [type(module).forward]
    for _ in range(_CALL_DEPTH):
        callees, frontier = frontier, []
        for callee in map(_plain_function, callees):
            if id(callee) in seen:
                continue
            seen.add(id(callee))
            if isinstance(callee, nn.Softmax):
                names["softmax"] += 1
            elif inspect.isroutine(callee):
                names.setdefault(getattr(callee, "__name__", ""), 1)  # it may be known by another name
            if isinstance(callee, FunctionType) and not (callee.__module__ or "").startswith("torch."):
                names.update(mentioned := _names_in(callee.__code__))
                frontier.extend(_referents(callee, set(mentioned), module))
    return names


def _plain_function(callee: object) -> object:
    while isinstance(callee, functools.partial):
        callee = callee.func
    callee = getattr(callee, "__func__", callee)
    return inspect.unwrap(callee) if isinstance(callee, FunctionType) else callee


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            names.append(instruction.argval)
        elif instruction.opname == "BINARY_OP" and instruction.argrepr.startswith("@"):
            names.append("@")
        elif isinstance(instruction.argval, CodeType):
            names += _names_in(instruction.argval)
    return tuple(names)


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
