"""`Interceptor`: the torch function mode in which both models run, so that they can be compared exactly.

Two right models draw their dropout masks differently. So here no dropout drops anything, but each still
scales by 1/(1 - p): the results are repeatable, and a wrong rate or a missing rescale shows in them.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitmask.attention._compat import multi_head_attention_body
from vitmask.attention.call import Call

SDPA = F.scaled_dot_product_attention
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout}
_COINS = {torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_}
_UNIFORMS = {torch.rand, torch.rand_like, Tensor.uniform_}
_PRODUCTS = {torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}
_CASTS: dict[Any, torch.dtype] = {
    Tensor.float: torch.float32,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
}


class Draw(NamedTuple):
    """One dropout: its rate, unless it is written with `rand`, and how many random numbers it takes."""

    rate: float | None
    size: int


class Mistake(NamedTuple):
    """A well-known error, as a replacement for some of torch's functions. That for SDPA takes a `Call`."""

    cause: str
    functions: Collection[Any]
    replacement: Callable[..., Tensor]


class Interceptor(TorchFunctionMode):
    """Holds dropout still, keeps float64 from being narrowed, and notes what the model does.

    Args:
        uniform: What `torch.rand` returns. With None, dropout is left to chance.
        rescale: Whether torch's dropout functions still scale by 1/(1 - p).
        mistake: An error to commit on the model's behalf.
    """

    def __init__(self, uniform: float | None, rescale: bool, mistake: Mistake | None = None) -> None:
        super().__init__()
        self.uniform, self.rescale, self.mistake = uniform, rescale, mistake
        self.draws: list[Draw] = []
        self.functions: Counter[Any] = Counter()
        self.attention: Call | None = None  # the first call
        self.used: dict[int, bool] = {}  # the ids of parameters by first use, and whether that was `x @ W`
        self.dtypes: set[torch.dtype] = set()  # of activations
        self.casts_skipped: set[torch.dtype] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return multi_head_attention_body(*args, **kwargs)
        if func is SDPA:
            return self.attend(Call(*args, **kwargs), _torch_attention)
        self.functions[func] += 1
        if self.mistake and func in self.mistake.functions:
            result = self.mistake.replacement(*args, **kwargs)
        elif self.uniform is not None and func in _DROPOUTS:
            result = self._dropout(func, *args, **kwargs)
        else:
            result = self._without_narrowing(func, args, kwargs)
            if self.uniform is not None and (func in _COINS or func in _UNIFORMS):
                self._fix_outcome(result, func, args, kwargs, self.uniform)
        for output in result if isinstance(result, tuple) else (result,):
            if isinstance(output, Tensor) and output.requires_grad:
                self.dtypes.add(output.dtype)
                self._note_parameters(func, (*args, *kwargs.values()))
        return result

    def attend(self, call: Call, backend: Callable[[Call], Tensor]) -> Tensor:
        """An SDPA call, or one that `swap_attention` has sent to a backend."""
        self.functions[SDPA] += 1
        self.attention = self.attention or call
        if self.mistake and SDPA in self.mistake.functions:
            backend = self.mistake.replacement
        if self.uniform is None or not call.dropout_p:
            return backend(call)
        weights = math.prod(call.query.shape[:-1]) * call.key.shape[-2]
        return backend(call._replace(dropout_p=0.0)) * self._scale_for(Draw(call.dropout_p, weights))

    def _dropout(
        self,
        func: Any,
        input: Tensor,
        p: float,
        training: bool = True,
        inplace: bool = False,
        **options: bool,
    ) -> Tensor:
        if not p or not options.get("train", training):
            return input
        size = input.numel() if func in (F.dropout, torch.dropout) else math.prod(input.shape[:2])
        scale = self._scale_for(Draw(p, size))
        return input.mul_(scale) if inplace else input * scale

    def _scale_for(self, draw: Draw) -> float:
        self.draws.append(draw)
        assert draw.rate is not None
        return 1.0 if not self.rescale else 1 / (1 - draw.rate) if draw.rate < 1 else 0.0

    def _fix_outcome(
        self, drawn: Tensor, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], uniform: float
    ) -> None:
        """Overwrite the random numbers of a dropout that is written by hand."""
        if func in _UNIFORMS:
            if func is not Tensor.uniform_ or (len(args) == 1 and not kwargs):
                drawn.detach().fill_(uniform)
                self.draws.append(Draw(None, drawn.numel()))
            return
        given = args[1] if len(args) > 1 else kwargs.get("p", 0.5 if func is Tensor.bernoulli_ else args[0])
        chance = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
        drawn.detach().copy_(chance >= uniform)
        if rate := 1 - chance.mean().item():
            self.draws.append(Draw(rate, drawn.numel()))

    def _without_narrowing(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`scores.float()` is meant to add precision. In float64 it would take some away."""
        is_wide = args and isinstance(args[0], Tensor) and args[0].dtype == torch.float64
        if not is_wide or not args[0].requires_grad or func is Tensor.view:
            return func(*args, **kwargs)

        def widened(item: Any) -> Any:
            if isinstance(item, torch.dtype) and item in _CASTS.values():
                self.casts_skipped.add(item)
                return torch.float64
            return item

        if func in _CASTS:
            return args[0].to(widened(_CASTS[func]))
        return func(*map(widened, args), **{name: widened(item) for name, item in kwargs.items()})

    def _note_parameters(self, func: Any, arguments: tuple[Any, ...]) -> None:
        for argument in arguments:
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, nn.Parameter):
                    self.used.setdefault(id(item), func in _PRODUCTS and item is arguments[-1])


def _torch_attention(call: Call) -> Tensor:
    return SDPA(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
