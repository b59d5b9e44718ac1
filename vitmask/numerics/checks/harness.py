"""`Harness`: the backend under test, with a site and a context for whatever call a check makes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter, built_for, is_class, name_of, unwrapped
from vitmask.attention.call import Backend, Call
from vitmask.attention.context import NOT_SELF_ATTENTION, Context, Grid, Site
from vitmask.numerics import precision
from vitmask.numerics.subject import Subject
from vitmask.numerics.variant_oracle import reference_of

_GRID_TOKENS = range(4, 198)  # a table of positions need not reach past a ViT's 14 x 14


class Skipped(NotImplementedError):
    """A call that is left out on purpose. The message is the reason."""


@dataclass(frozen=True)
class Layout:
    """How the tokens of a model's site lie."""

    prefix_tokens: int
    grid: Grid


class Harness(Adapter):
    """It builds a class once for each shape, and never touches the user's own instance.

    Attributes:
        autocast: Calls in half precision run under autocast. With parameters they always do, as in training.
        rounds: The backend has shown that it computes float32 inputs in fewer bits.
        layout: That of the model's site, if there is one. Otherwise one is made up for each length.
        left_out: The options, by `options_of`, with which no call is made, each with the reason.
    """

    def __init__(
        self,
        fn: Backend,
        device: torch.device,
        *,
        variant: bool,
        reference: Backend | None,
        site: Site | None = None,
    ) -> None:
        self.device, self.autocast, self.rounds = device, False, False
        self.fn, self.name, self.reference, self.site = fn, name_of(fn), reference, site
        self.layout: Layout | None = None
        self.left_out: dict[str, str] = {}
        self._built: dict[tuple[object, ...], Adapter] = {}
        self.variant = variant or reference is not None or getattr(unwrapped(fn), "variant", None) is True
        self.shared = None if is_class(fn) else Adapter(fn)  # which raises if the signature cannot work

    def __call__(self, call: Call, context: Context | None = None) -> Tensor:
        return self.for_call(call)(call)

    def for_call(self, call: Call) -> Adapter:
        for option in options_of(call) & self.left_out.keys():
            raise Skipped(self.left_out[option])
        if call.value.dtype == torch.float64 and not precision.has_float64(self.device):
            raise Skipped(f"{self.device.type} has no float64.")
        key = call.query.shape, call.key.shape[-2], call.value.dtype
        if key not in self._built:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                self._built[key] = self._build(call)
        backend = self._built[key]
        return Subject.of(backend, self.device, autocast=self.autocast or bool(backend.parameters()))

    def _build(self, call: Call) -> Adapter:
        query, shared = call.query, self.shared
        if shared and not (shared.module or shared.takes_context or self.reference):
            return Adapter(self.fn, variant=self.variant)
        if query.ndim != 4:
            raise Skipped("A site has a batch and heads.")
        (batch, heads, tokens, width), layout = query.shape, self.layout or _layout_of(query.shape[2])
        dim = vars(self.site).get("dim", heads * width) if self.site else heads * width
        name, index, count = (
            (self.site.name, self.site.index, self.site.count) if self.site else ("attn", 1, 4)
        )
        site = Site(name, index, count, heads, width, dim, layout.grid)
        backend = Adapter(built_for(site, self.fn), variant=self.variant, reference=self.reference)
        if backend.takes_context and not self.layout and tokens not in _GRID_TOKENS:
            raise Skipped("A context is supplied for the grids of usual ViTs.")
        inputs = torch.randn(batch, call.key.shape[2], dim).to(self.device, call.value.dtype)
        backend.context = (
            Context(site, inputs, layout.prefix_tokens, layout.grid)
            if tokens == call.key.shape[2] == layout.prefix_tokens + math.prod(layout.grid)
            else Context(site, inputs, no_grid=NOT_SELF_ATTENTION)
        )
        if backend.module is None:
            return backend
        copied = backend.isolated_copy(torch.promote_types(query.dtype, torch.float32))
        copied.module.to(self.device)  # type: ignore[union-attr]
        # Against a reference that cannot follow them, the parameters must stay where they start.
        if self.variant and (
            self.reference is None
            or reference_of(Subject.of(copied, self.device, autocast=False)).parameters()
        ):
            move_parameters(copied)
        return copied


@torch.no_grad()
def move_parameters(backend: Adapter) -> None:
    """Away from where they start, since a table of zeros would hide every mistake in its use."""
    generator = torch.Generator().manual_seed(0)
    for parameter in backend.parameters().values():
        noise = torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter)
        parameter += 0.1 * noise * (parameter.square().mean().sqrt().item() or 1)


def options_of(call: Call) -> set[str]:
    """What a call asks for beyond plain self-attention, by the name of the check that covers it."""
    names = {"scale": "scale argument", "attn_mask": "float masks"}
    if call.attn_mask is not None and call.attn_mask.dtype == torch.bool:
        names["attn_mask"] = "boolean masks"
    is_plain = call.query.ndim == 4 and call.query.shape[2] == call.key.shape[2]
    return {names.get(name, name) for name in call.needed_options()} | (
        set() if is_plain else {"other shapes"}
    )


def _layout_of(tokens: int) -> Layout:
    """A class token if the count is odd, and the squarest grid that holds the rest."""
    patches = tokens - (prefix := tokens % 2 if tokens > 1 else 0)
    rows = max(n for n in range(1, math.isqrt(patches) + 1) if patches % n == 0)
    return Layout(prefix, (rows, patches // rows))
