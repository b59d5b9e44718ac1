"""A model's attention sites: finding them, choosing among them, and describing each as a `Site`.

Sites are found without running the model, by reading what each module's `forward` refers to.
"""

import dis
import fnmatch
import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

from torch import nn

from vitmask.attention.context import Grid, Site
from vitmask.errors import AttentionError

BACKEND = "attention_backend"  # the child of a swapped module that holds its backend's parameters

# Hugging Face modules look their attention function up in a registry.
_LEADS_TO_SDPA = {"scaled_dot_product_attention", "multi_head_attention_forward", "ALL_ATTENTION_FUNCTIONS"}
_PRODUCTS = ("@", "matmul", "bmm", "baddbmm", "mm", "einsum", "tensordot")
_CALL_DEPTH = 4
_HEADS = ("num_heads", "num_attention_heads", "heads", "n_heads", "n_head", "nhead")
_QUERY_LAYERS = ("q", "wq", "to_q", "q_proj", "w_q", "query")
_HEAD_DIM = ("head_dim", "attention_head_size", "dim_head")


def select_sites(model: nn.Module, wanted: Iterable[int | str] | None) -> tuple[list[str], list[str]]:
    """The names of the `wanted` sites, and of all the model's.

    An entry is an index, a glob pattern, or a module that holds sites. A module that is named exactly and
    holds none counts as one. With None, all are wanted.
    """
    modules = {name: module for name, module in model.named_modules() if not is_in_backend(name)}
    found = [name for name, module in modules.items() if _is_attention(_names_reached_from_forward(module))]
    if wanted is not None:
        wanted = [wanted] if isinstance(wanted, str | int) else list(wanted)
        named = [name for name in modules if name in wanted and not any(contains(name, s) for s in found)]
        found = [name for name in modules if name in found or name in named]
    if not found:
        remedy = (
            "give each attention module's whole name in `sites`, as named_modules() has it: a pattern or an "
            "index chooses only among the sites that were found"
            if wanted
            else "name its attention modules with swap_attention(model, fn, sites=[...])"
        )
        raise AttentionError(
            f"Cannot swap the attention of {type(model).__name__}: none of its modules calls torch's "
            "scaled_dot_product_attention, or takes a softmax between two matrix products. Train it as it is "
            f"with attention=stock, or {remedy}."
        )
    if wanted == []:
        raise AttentionError("attention.sites is empty. List one or more sites, or leave it out for all.")
    chosen = {name for entry in wanted or ["*"] for name in _matching(found, entry)}
    return [name for name in found if name in chosen], found


def calls_sdpa(module: nn.Module) -> bool:
    """Whether a module's code can call SDPA, as opposed to attention that is only written out by hand."""
    return bool(_names_reached_from_forward(module).keys() & _LEADS_TO_SDPA)


def takes_softmax(module: nn.Module) -> bool:
    return _has_softmax(_names_reached_from_forward(module))


def describe_site(module: nn.Module, name: str, all_sites: list[str], grid: Grid | None) -> Site:
    """A module's `Site`, from the attributes that timm, torch, Hugging Face and most other attention have."""
    linears = {
        own.lower(): layer
        for own, layer in module.named_modules()
        if isinstance(layer, nn.Linear) and not is_in_backend(own)
    }
    heads, head_dim = _first_number(module, _HEADS), _first_number(module, _HEAD_DIM)
    dim = _first_number(module, ("embed_dim",)) or next((each.in_features for each in linears.values()), None)
    if head_dim is None and heads and dim:
        widths = [layer.out_features // 3 for own, layer in linears.items() if "qkv" in own]
        widths += [layer.out_features for own, layer in linears.items() if own in _QUERY_LAYERS]
        head_dim = next(iter(widths), dim) // heads
    return Site(name, all_sites.index(name), len(all_sites), heads, head_dim, dim, grid)


def is_in_backend(name: str) -> bool:
    """Whether a module's name or a state key belongs to a backend."""
    return BACKEND in name.split(".")


def contains(outer: str, inner: str) -> bool:
    """Whether the module named `inner` is `outer` or lies inside it."""
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _matching(found: list[str], entry: int | str) -> list[str]:
    if entry in found:
        return [str(entry)]
    if type(entry) is int:
        matches = [found[entry]] if -len(found) <= entry < len(found) else []
    else:
        matches = [
            name for name in found if fnmatch.fnmatchcase(name, str(entry)) or contains(str(entry), name)
        ]
    if not matches:
        listed = ", ".join(found if len(found) <= 4 else [*found[:2], "...", *found[-2:]])
        raise AttentionError(
            f"{entry!r} in attention.sites matches none of the model's {len(found)} sites ({listed}). "
            'List indices such as [-2,-1], or patterns such as ["blocks.1*"].'
        )
    return matches


def _first_number(module: nn.Module, names: Iterable[str]) -> int | None:
    return next((value for name in names if isinstance(value := getattr(module, name, None), int)), None)


def _is_attention(mentions: Counter[str]) -> bool:
    """Whether code calls SDPA, or has a softmax and two matrix products, which a router has not."""
    products = sum(mentions[name] for name in _PRODUCTS)
    return bool(mentions.keys() & _LEADS_TO_SDPA) or (_has_softmax(mentions) and products >= 2)


def _has_softmax(mentions: Counter[str]) -> bool:
    return any("softmax" in name.lower() for name in mentions)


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
            elif isinstance(callee, nn.Sequential):
                frontier.extend(layer for layer in callee if isinstance(layer, nn.Softmax))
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
        yield from (namespace[name] for name in names & namespace.keys())
    for owner in (module, *(child for name, child in module.named_children() if name != BACKEND)):
        for namespace in map(vars, (owner, *type(owner).__mro__)):
            yield from (namespace[name] for name in names & namespace.keys() if name != "forward")
