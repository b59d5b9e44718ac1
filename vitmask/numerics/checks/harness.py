"""`Harness`: the backend under test, with a site and a context for whatever call a check makes."""

import math
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter, built_for, is_class, is_variant, is_whole_module, name_of
from vitmask.attention.call import Backend, Call
from vitmask.attention.context import NOT_SELF_ATTENTION, Context, Grid, Site
from vitmask.errors import UnsupportedArgumentError, WrongKernelError
from vitmask.numerics import precision
from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.oracle import reference_of
from vitmask.numerics.runner import Results, Runner, WrongShapeError, isolated, yardstick_of
from vitmask.numerics.sharing import Shared, beside_references, finding, shared_after

# How code says "I do not do that" on purpose. vitmask's own refusals are ValueErrors.
REFUSALS = (NotImplementedError, AssertionError, ValueError)
_GRID_TOKENS = range(4, 198)  # a table of positions need not reach past a ViT's 14 x 14
# Where in a run it is checked: past a warm-up or a switch at half time, and before a decay has ended.
STEP, STEPS = 6_000, 10_000


class Skipped(NotImplementedError):
    """A call that is left out on purpose. The message is the reason."""


class Outcome(NamedTuple):
    """How a check ended. Outcomes that share a `cause`, or else their `detail`, are reported once."""

    grade: Grade
    detail: str = ""
    cause: Hashable = None

    @property
    def reason(self) -> Hashable:
        return self.grade, self.cause or self.detail


Check = Callable[["Harness", Cases], Outcome]


class Harness:
    """The backend under test. A class is built once for each shape, and an instance is copied.

    Attributes:
        autocast: Calls in half precision run under autocast. With parameters they always do, as in training.
        rounds: The backend has shown that it computes float32 inputs in fewer bits.
        layout: The prefix tokens and the grid of a model's site. Otherwise they are made up for each length.
        site: The site that it is built for. Heads and width come from each call, unless it is a whole module.
        earlier: The sites that run before that one, to fill `context.shared`.
        left_out: The options, by `options_of`, with which no call is made, each with the reason.
    """

    def __init__(
        self,
        fn: Backend,
        device: torch.device,
        variant: bool,
        reference: Backend | None,
        site: Site | None = None,
    ) -> None:
        self.fn, self.name, self.device, self.reference = fn, title_of(fn), device, reference
        self.site = site = site or Site("attn", 1, 4, None, None, None)
        self.earlier = [_like(site, f"site {index}", index) for index in range(site.index)]
        self.is_whole_module = is_whole_module(fn)
        self.variant = variant or reference is not None or is_variant(fn)
        self.yardstick = yardstick_of(self.variant, reference)
        self.instance = None if is_class(fn) else Adapter(fn)  # which raises if the signature cannot work
        self.autocast = self.rounds = False
        self.layout: tuple[int, Grid] | None = None
        self.left_out: dict[str, str] = {}
        self._built: dict[Hashable, Adapter] = {}

    def __call__(self, call: Call) -> Tensor:
        return self.runner(call)(call)

    def differentiate(self, call: Call, upstream: Tensor | None = None) -> Results:
        return self.runner(call).differentiate(call, upstream)

    def run(self, check: Check, cases: Cases, on_crash: Grade = Grade.FAIL) -> Outcome:
        """The outcome of a check, also if the backend raises in it."""
        precision.reseed(self.device)
        try:
            return check(self, cases)
        except WrongKernelError:
            raise
        except Exception as error:
            return refusal(error) if isinstance(error, REFUSALS) else crash(error)._replace(grade=on_crash)

    def runner(self, call: Call) -> Runner:
        """The backend that serves calls of this shape and dtype, after the earlier sites have run."""
        for option in options_of(call) & self.left_out.keys():
            raise Skipped(self.left_out[option])
        if call.value.dtype == torch.float64 and not precision.has_float64(self.device):
            raise Skipped(f"{self.device.type} has no float64.")
        if self.instance is None and call.value.shape[-1] != call.query.shape[-1]:
            raise Skipped("A class is built for a site, whose values are as wide as its heads.")
        runner = self._runner_at(self.site, call)
        if not self.earlier or runner.context is None:
            return runner
        sites: list[tuple[Runner, Call]] = []
        shared: Shared = {}
        for turns, site in enumerate(self.earlier, 1):
            sites.append((finding(shared, self._runner_at(site, call)), _turned(call, turns)))
            shared = shared_after(*sites[-1])
        *_, runner = beside_references([*sites, (finding(shared, runner), call)])
        if not shared and not runner.shared_by_reference:
            self.earlier = []
        return runner

    @contextmanager
    def at_first_site(self) -> Iterator[None]:
        """A block in which the backend is at the first site, where nothing is shared yet."""
        site, earlier = self.site, self.earlier
        self.site, self.earlier = earlier[0], []
        try:
            yield
        finally:
            self.site, self.earlier = site, earlier

    def _runner_at(self, site: Site, call: Call) -> Runner:
        key = site, call.query.shape, call.key.shape[-2], call.value.dtype
        if key not in self._built:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(site.index)
                self._built[key] = self._build(site, call)
        backend = self._built[key]
        return Runner(backend, self.device, self.autocast or bool(backend.parameters()))

    def _build(self, like: Site, call: Call) -> Adapter:
        if self.instance and not (self.instance.module or self.instance.takes_context or self.reference):
            return Adapter(self.fn, variant=self.variant)
        if call.query.ndim != 4:
            raise Skipped("A site has a batch and heads.")
        (batch, heads, tokens, width), keys = call.query.shape, call.key.shape[2]
        prefix, grid = self.layout or _layout_of(tokens)
        dim = like.known("dim") or heads * width
        if self.is_whole_module:
            heads, width, dim = like.known("heads"), like.known("head_dim"), width
        site = Site(like.name, like.index, like.count, heads, width, dim, grid)
        backend = Adapter(built_for(site, self.fn), variant=self.variant, reference=self.reference)
        if backend.takes_context and not self.layout and tokens not in _GRID_TOKENS:
            raise Skipped("A context is supplied for the grids of usual ViTs.")
        inputs = torch.randn(batch, keys, site.dim).to(self.device, call.value.dtype)
        if tokens == keys == prefix + math.prod(grid):
            context = Context(site, inputs, prefix, grid)
        else:
            context = Context(site, inputs, no_grid=NOT_SELF_ATTENTION)
        context.step, context.progress = STEP, STEP / STEPS
        if (backend := backend.in_context(context)).module is None:
            return backend
        own = Runner(
            isolated(backend, self.device, torch.promote_types(call.query.dtype, torch.float32)), self.device
        )
        # Against a reference that cannot follow them, the parameters must stay where they start.
        if self.yardstick == "itself" or (self.reference and reference_of(own).parameters()):
            move_parameters(own)
        return own.backend


@torch.no_grad()
def move_parameters(runner: Runner) -> None:
    """Add noise to the parameters, since a table of zeros would hide every mistake in its use."""
    generator = precision.seeded()
    for parameter in runner.parameters().values():
        size = parameter.square().mean().sqrt().item() or 1
        parameter += 0.1 * precision.noise_like(parameter, generator) * size


def options_of(call: Call) -> set[str]:
    """What a call asks for beyond plain self-attention, by the name of the check that covers it."""
    is_boolean = call.attn_mask is not None and call.attn_mask.dtype == torch.bool
    names = {"scale": "scale argument", "attn_mask": "boolean masks" if is_boolean else "float masks"}
    options = {names.get(name, name) for name in call.needed_options()}
    is_plain = call.query.ndim == 4 and call.query.shape[2:] == call.value.shape[2:]
    return options if is_plain else options | {"other shapes"}


def crash(error: Exception) -> Outcome:
    """The failure that an exception is. Its cause is its type and the line that raised it."""
    detail = (str(error).strip().splitlines() or [""])[0]
    if isinstance(error, UnsupportedArgumentError):
        detail = "It does not take that argument."
    elif not isinstance(error, WrongShapeError | Skipped):
        detail = f"{type(error).__name__}: {detail}"
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return Outcome(Grade.FAIL, detail, (type(error).__name__, frame.f_code, line))


def refusal(error: Exception) -> Outcome:
    return crash(error)._replace(grade=Grade.SKIPPED if isinstance(error, Skipped) else Grade.UNSUPPORTED)


def title_of(backend: Backend) -> str:
    """A backend's name, and those of all that it wraps, as in Rope+Gated."""
    inner = getattr(backend, "keywords", {}).get("inner")
    return name_of(backend) + (f"+{title_of(inner)}" if callable(inner) else "")


def _like(site: Site, name: str, index: int) -> Site:
    return Site(name, index, site.count, *map(site.known, ("heads", "head_dim", "dim", "grid")))


def _turned(call: Call, turns: int) -> Call:
    """An earlier site's call: other numbers from the same tokens, so the invariants reach what it shares."""
    query, key, value = (
        tensor.roll(turns * shift, -1) for tensor, shift in zip(call[:3], (2, 3, 1), strict=True)
    )
    return call._replace(query=query, key=key, value=value, dropout_p=0.0)


def _layout_of(tokens: int) -> tuple[int, Grid]:
    """A class token if the count is odd, and the squarest grid that holds the rest."""
    patches = tokens - (prefix := tokens % 2 if tokens > 1 else 0)
    rows = max(n for n in range(1, math.isqrt(patches) + 1) if patches % n == 0)
    return prefix, (rows, patches // rows)
