"""`swap_attention`: send a model's attention to a backend, without touching any other model."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vitmask.attention import whole_module
from vitmask.attention.adapter import Adapter, built_for, is_class
from vitmask.attention.call import Backend
from vitmask.attention.context import Grid, Site
from vitmask.attention.passes import Passes, this_thread
from vitmask.attention.routes import add_route, passes_of, route_of, routes_of
from vitmask.attention.sites import BACKEND, calls_sdpa, contains, describe_site, select_sites, takes_softmax
from vitmask.attention.tokens import TokenTracker, usual_grid
from vitmask.errors import AttentionError

Model = TypeVar("Model", bound=nn.Module)


def swap_attention(
    model: Model,
    fn: Backend,
    *,
    sites: Iterable[int | str] | None = None,
    variant: bool = False,
    reference: Backend | None = None,
    grid: Grid | None = None,
    prefix_tokens: int | None = None,
) -> Model:
    """Make the attention of `model` call `fn`. Works in place and returns the model.

    A backend's parameters become the model's, so swap before you build the optimiser. What a backend draws
    as it is built leaves torch's random state as it was.

    Args:
        model: Any module whose attention calls torch's SDPA, or is softmax attention written out by hand.
        fn: The backend, which is called like SDPA. A class is built once for each site, from its `Site`. A
            function or an instance is shared by all sites. `partial(Outer, inner=fn)` wraps one in another.
        sites: The sites to swap: indices, glob patterns, or names as in `named_modules()`. By default, all.
        variant: For probes: `fn` is meant to differ from softmax attention.
        reference: For probes: a plain implementation that defines what is right.
        grid: The (rows, columns) of the patches, for a model that cannot tell them.
        prefix_tokens: How many tokens come before the patches, for a model that cannot tell that.
    """
    names, all_sites = select_sites(model, sites)
    modules = dict(model.named_modules())
    if any(isinstance(modules[name], torch.fx.GraphModule) for name in names):
        raise AttentionError(
            "A model that FX has traced writes its forward anew when it is copied, which would drop the "
            "backend. Swap its attention first, and trace it afterwards."
        )
    described = {
        name: describe_site(modules[name], name, all_sites, grid or usual_grid(model)) for name in names
    }
    with torch.random.fork_rng([]):  # all are built before any is put in, so that an error changes nothing
        backends = {
            name: Adapter(built_for(site, fn), variant=variant, reference=reference)
            for name, site in described.items()
        }
    shells = {name: _shell_for(modules[name], described[name], backends[name]) for name in names}
    for name, backend in backends.items():
        _install(model, modules[name], described[name], backend, shells[name], is_shared=not is_class(fn))

    routes = routes_of(model)
    for name, route in routes.items():
        route.holds_sites = any(contains(name, other) for other in routes if other != name)
    for name, module in modules.items():
        if isinstance(module, nn.TransformerEncoder) and any(contains(name, site) for site in names):
            module.use_nested_tensor = False  # in eval, it would hand nested tensors to a fused layer
    if reference is not None or backends[names[0]].takes_context:
        tracker = track_tokens(model)
        tracker.supplied_grid = grid
        tracker.prefix_tokens = tracker.prefix_tokens if prefix_tokens is None else prefix_tokens
    return model


def attention_sites(model: nn.Module) -> list[str]:
    """The names of the modules in `model` whose attention has been swapped."""
    return list(routes_of(model))


def track_tokens(model: nn.Module) -> TokenTracker:
    """Give every swapped site a context from now on."""
    routes = routes_of(model)
    tracker = next((route.tracker for route in routes.values() if route.tracker), None)
    tracker = tracker or TokenTracker(model, first_site=next(iter(routes)))
    passes = next(iter(passes_of(model)), None) or Passes(model)
    for route in routes.values():
        route.tracker, route.passes = tracker, route.passes or passes
    return tracker


def set_progress(model: nn.Module, step: int, total: int) -> None:
    """Tell the model's backends how far training is, as `context.step` and `context.progress`.

    Args:
        model: A swapped model, or a wrapper around one.
        step: The optimiser steps done.
        total: Those of the whole run.
    """
    if not 0 <= step <= total or total <= 0:
        raise AttentionError(
            f"Step {step} of {total} is no progress. Give the steps done, and the run's total."
        )
    for passes in passes_of(model):
        passes.set_progress(int(step), step / total, next(model.parameters(), torch.empty(0)).device)


def extra_loss(model: nn.Module) -> Tensor:
    """The sum of all that backends gave to `context.add_loss` in the model's latest forward pass.

    Add it to your loss. It is zero if they gave nothing.
    """
    return sum(extra_losses(model).values(), torch.zeros(()))


def extra_losses(model: nn.Module) -> dict[str, Tensor]:
    """The parts of `extra_loss` by name, each summed over the sites."""
    losses: dict[str, Tensor] = {}
    for passes in passes_of(model):
        if passes.losses and passes.thread != this_thread():
            raise AttentionError(
                "The latest forward pass ran in another thread, as under DataParallel, so its losses are not "
                "all at hand. Use DistributedDataParallel."
            )
        losses |= {
            name: losses[name] + value if name in losses else value for name, value in passes.losses.items()
        }
    return losses


def _shell_for(module: nn.Module, site: Site, backend: Adapter) -> whole_module.Shell | None:
    if (route := route_of(module)) is not None and route.shell is not None:
        raise AttentionError(
            f"{site.name or 'The model'} has lost its projections to {route.backend.name}, which is a whole "
            "module. Build the model again to give it another backend."
        )
    return whole_module.Shell(module, site) if backend.is_whole_module else None


def _install(
    model: nn.Module,
    module: nn.Module,
    site: Site,
    backend: Adapter,
    shell: whole_module.Shell | None,
    *,
    is_shared: bool,
) -> None:
    if route_of(module) is None:
        _leave_shortcuts(module)
    route = add_route(module)
    route.is_only_fused = calls_sdpa(module) and not takes_softmax(module)
    route.site, route.backend, route.shell = site, backend, shell
    if hasattr(module, BACKEND):
        delattr(module, BACKEND)
    # A method of the model itself, or of a module around it, has its parameters in place already.
    if (owner := backend.module) is None or any(inside is module for inside in owner.modules()):
        return
    if (weight := next(module.parameters(), None)) is not None:
        owner.to(weight.device, None if is_shared or not weight.is_floating_point() else weight.dtype)
    module.add_module(BACKEND, owner.train(module.training))
    if shell is not None:
        whole_module.empty(module)
    if backend.parameters() and not isinstance(vars(model).get("no_weight_decay"), _NoWeightDecay):
        vars(model)["no_weight_decay"] = _NoWeightDecay(model)


def _leave_shortcuts(module: nn.Module) -> None:
    """Turn off the paths on which a module would not call SDPA."""
    if hasattr(module, "fused_attn"):  # timm
        vars(module)["fused_attn"] = True
    if isinstance(module, nn.MultiheadAttention):
        # In eval, TransformerEncoderLayer runs one fused kernel unless some submodule has a hook.
        module.register_forward_pre_hook(_do_nothing)


def _do_nothing(module: nn.Module, args: tuple[Any, ...]) -> None:
    return None


class _NoWeightDecay:
    """The `no_weight_decay` method that timm's optimisers read: the model's own names, and its backends'."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.own = model, set(getattr(model, "no_weight_decay", set)())

    def __call__(self) -> set[str]:
        names = set(self.own)
        for name, module in self.model.named_modules():
            if name.rpartition(".")[2] == BACKEND:
                names |= {f"{name}.{key}" for key in _spared_from_decay(module)}
        return names


def _spared_from_decay(backend: nn.Module) -> set[str]:
    """The parameters that a backend's `no_weight_decay()` names, or else all but its layers' kernels.

    Gains, sinks, temperatures and bias tables mean something by their size, so they should not shrink.
    """
    if hasattr(backend, "no_weight_decay"):
        return set(backend.no_weight_decay())  # type: ignore[operator]
    layers = (nn.Linear, nn.Conv1d, nn.Conv2d)
    kernels = {f"{name}.weight" for name, layer in backend.named_modules() if isinstance(layer, layers)}
    return {name for name, _ in backend.named_parameters() if name not in kernels}
