"""Whether an error beyond the budget is still rounding, only coarser, or comes from another formula.

Size cannot tell: a scale that is 0.05% off costs less than TF32 does. But a formula's error follows the
inputs smoothly, and a rounding error is drawn anew whenever they move. So the backend runs again on inputs
that are moved a little, and the two errors are compared.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vitmask.attention.adapter import Adapter
from vitmask.attention.backends.reference import reference
from vitmask.attention.call import Call
from vitmask.numerics.differentiate import Results, differentiate
from vitmask.numerics.oracle import Deviation, Oracle, distance, norm, visible
from vitmask.numerics.precision import HALF
from vitmask.numerics.variant_oracle import VariantOracle, oracle_for, without_empty_rows

_STRETCH = 1.0137  # two or three steps of bf16, so that every rounding falls differently
_BLURRED = 0.02  # from this error of the textbook formula, scores lie too far apart for a small move to cross
_BF16_STEP = 2**-8
_FEW_NUMBERS = 64  # too few to compare two errors by, as in a parameter for each head

Run = Callable[[Call, Tensor], Results]


def is_rounding(
    backend: Adapter,
    run: Run,
    oracle: Oracle | VariantOracle,
    results: Results,
    deviations: list[Deviation],
    *,
    may_round: bool = True,
) -> bool:
    """Whether rounding explains those `deviations` of `results` that are beyond the budget.

    `run` gave those results for the oracle's call and upstream gradient. Without `may_round`, the backend
    was exact on ordinary inputs, so it gets no benefit of the doubt on hard ones.
    """
    call, upstream, dtype = oracle.call, oracle.upstream, oracle.call.value.dtype
    beyond = [deviation for deviation in deviations if deviation.budget_used > 1]
    if any(deviation.error == torch.inf for deviation in beyond):
        return False
    textbook = _errors_of_textbook(oracle if isinstance(oracle, Oracle) else oracle.softmax)
    if may_round and textbook["output"] > _BLURRED:
        return distance(results["output"], oracle.truth["output"]) <= 3 * textbook["output"] * norm(
            oracle.truth["output"]
        )
    moved = _stretched(call)
    moved_upstream = (upstream * _STRETCH).to(dtype).to(upstream.dtype)
    again, truth = run(moved, moved_upstream), oracle_for(backend, moved, moved_upstream).truth

    def explained(deviation: Deviation) -> bool:
        part = deviation.part
        error = results[part].double() - oracle.truth[part]
        drawn_anew = distance(again[part].double() - truth[part], error) / 2**0.5
        is_small = error.numel() < _FEW_NUMBERS and len(beyond) > 1
        smoothness = 0.0 if is_small else norm(error) / max(drawn_anew, 1e-300)
        size = deviation.error / max(textbook.get(part, max(textbook.values())), _BF16_STEP)
        is_noise = smoothness <= 2.5 and (dtype in HALF or size <= 8)
        # Tensor cores cut bits off, which shrinks every product alike. And a few near ties can stay put.
        return is_noise or (smoothness <= 10 and size <= 1.5)

    return all(map(explained, beyond))


def _errors_of_textbook(oracle: Oracle) -> dict[str, float]:
    """Those of the plain formula in bf16: the coarsest arithmetic that people train in."""
    call = oracle.call._replace(attn_mask=without_empty_rows(oracle.call))
    results = differentiate(lambda call: reference(*call), call.to(torch.bfloat16), oracle.upstream)
    results["output"] = results["output"] * visible(oracle.call).any(-1, keepdim=True)
    return {deviation.part: deviation.error for deviation in oracle.judge(results, torch.bfloat16)}


def _stretched(call: Call) -> Call:
    """The scores stay as they are, so a formula's error does too."""
    if (mask := call.attn_mask) is not None and mask.is_floating_point():
        is_blocked = mask <= torch.finfo(mask.dtype).min
        mask = torch.where(is_blocked, mask, mask * _STRETCH).detach().requires_grad_(mask.requires_grad)
    return call._replace(
        query=call.query * _STRETCH, key=call.key / _STRETCH, value=call.value * _STRETCH, attn_mask=mask
    )
