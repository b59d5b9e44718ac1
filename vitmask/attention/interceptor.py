"""`Interceptor`: the torch function mode that catches attention calls.

Swapped modules, the probes, the NaN trace and `diff_models` all see attention through it.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitmask.attention._compat import multi_head_attention_body
from vitmask.attention.call import Call
from vitmask.attention.handwritten.deferred import computed
from vitmask.attention.softmax import attention_scores, masked_softmax
from vitmask.errors import AttentionError

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # from a torch function and its arguments

_SDPA = F.scaled_dot_product_attention
_MULTI_HEAD = F.multi_head_attention_forward


class Interceptor(TorchFunctionMode):
    """While active, it hands each SDPA call to `attend`, the one inside `nn.MultiheadAttention` too.

    Args:
        attend: Computes an attention call.
        other: Runs every other torch function. By default they run as they are.
        weights: Gives a call's attention weights. With it, `nn.MultiheadAttention` calls SDPA even under
            `need_weights=True`.
    """

    def __init__(
        self,
        attend: Callable[[Call], Tensor],
        other: Run | None = None,
        weights: "Callable[[Call], Tensor | NoWeights] | None" = None,
    ) -> None:
        super().__init__()
        self.attend, self.other, self.weights = attend, other, weights
        self.latest: Call | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            self.latest = Call(*(computed(each) for each in Call(*args, **kwargs)))
            return self.attend(self.latest)
        if func is _MULTI_HEAD:
            return self._multi_head(args, kwargs)
        if func is Tensor.unflatten:  # torch 2.9 cannot compile the method from inside a mode
            func = torch.unflatten
        return func(*args, **kwargs) if self.other is None else self.other(func, args, kwargs)

    def _multi_head(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Tensor, Any]:
        if self.weights is None or not options["need_weights"]:
            with self:
                return multi_head_attention_body(*args, **options)
        # is_causal is only a hint beside a mask, and the path that returns weights goes by the mask.
        is_causal = options["is_causal"] and options["attn_mask"] is None
        output, _ = self._multi_head(args, options | {"need_weights": False, "is_causal": is_causal})
        assert self.latest is not None
        if isinstance(weights := self.weights(self.latest), Tensor):
            weights = (weights.mean(1) if options["average_attn_weights"] else weights).to(output.dtype)
            weights = weights if output.ndim == 3 else weights.squeeze(0)
        return output, weights


def softmax_weights(call: Call) -> Tensor:
    """The softmax of a call's scores, before any dropout."""
    scores = attention_scores(call.query, call.key)
    if call.is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    return masked_softmax(scores, call.attn_mask)


class NoWeights:
    """A variant's weights, which raise when they are used. Most callers ask by default and never look."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, *call: Any) -> NoReturn:
        cls.refuse()

    @staticmethod
    def refuse(*operands: Any) -> NoReturn:
        raise AttentionError(
            "nn.MultiheadAttention cannot return the weights of an attention variant, which are no plain "
            "softmax. Call it with need_weights=False, or leave it out with swap_attention(..., sites=[...])."
        )

    __getitem__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = refuse
