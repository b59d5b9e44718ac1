"""Name the likely cause of a wrong result, by finding a known mistake that gives the same numbers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vitmask.attention.backends.reference import reference
from vitmask.attention.call import Call
from vitmask.numerics.differentiate import Results
from vitmask.numerics.oracle import Deviation, Oracle, visible
from vitmask.numerics.variant_oracle import VariantOracle


def explain(oracle: Oracle | VariantOracle, results: Results, wrong: Deviation) -> str | None:
    if wrong.part == "output" and isinstance(oracle, VariantOracle):
        return "It differs from its reference." if results["output"].isfinite().all() else None
    if wrong.part == "output":
        return _explain_output(
            oracle.call.to(torch.float64), results["output"].double(), oracle.truth["output"]
        )
    return _explain_gradient(wrong, results[wrong.part].double(), oracle.truth[wrong.part])


@torch.no_grad()
def _explain_output(call: Call, actual: Tensor, truth: Tensor) -> str | None:
    def matches(candidate: Tensor, share: float = 0.05) -> bool:
        if candidate.shape != actual.shape:
            return False
        close = share * (actual - truth).nan_to_num().norm() + 1e-12
        same_gaps = torch.equal(candidate.isnan(), actual.isnan())
        return same_gaps and bool((actual - candidate).nan_to_num().norm() < close)

    for cause, candidate in _mistakes(call, truth):
        if matches(candidate):
            return cause
    if not actual.isfinite().all():
        return None
    factor = _best_factor(actual, truth)
    if matches(truth * factor):
        return f"The output is {factor:.6g} times what it should be: the weights do not sum to 1."

    def rescaled(factor: float) -> Tensor:
        return reference(*call._replace(scale=call.softmax_scale() * factor))

    factor = 1.0
    for _ in range(12):  # Gauss-Newton on the scale
        here = rescaled(factor)
        step = _best_factor(actual - here, (rescaled(factor * 1.001) - here) / 0.001)
        factor *= 1 + max(-0.5, min(step, 1.0))
    if matches(rescaled(factor)):
        return f"The scale is wrong: {factor:.6g} times what it should be."
    if matches(rescaled(factor), share=0.5):  # the rest may be coarse rounding
        return f"The scale is wrong: about {factor:.3g} times what it should be."
    return None


def _mistakes(call: Call, truth: Tensor) -> Iterator[tuple[str, Tensor]]:
    """What each well-known mistake would return for this call."""

    def with_(**changes: object) -> Tensor:
        return reference(**call._asdict() | changes)  # type: ignore[arg-type]

    query, key, value, mask = call[:4]
    scale = call.softmax_scale()
    if call.scale is not None:
        yield "The `scale` argument is ignored.", with_(scale=None)
    yield "The scale is missing: multiply the scores by 1/sqrt(head width).", with_(scale=1.0)
    yield "The scale is applied twice.", with_(scale=scale**2)
    yield "The scale is doubled.", with_(scale=scale * 2)

    if mask is not None:
        yield "The mask is ignored.", with_(attn_mask=None)
    if mask is not None and mask.dtype == torch.bool:
        inverted = "The mask is inverted: True must mean allowed, unlike in nn.MultiheadAttention."
        yield inverted, with_(attn_mask=~mask)
        yield "The boolean mask is added as 0/1: set blocked scores to -inf.", with_(attn_mask=mask.double())
        yield "The mask is applied after the softmax.", (query @ key.mT * scale).softmax(-1) * mask @ value
        zeroed = (query @ key.mT * scale * mask).softmax(-1) @ value
        yield "The scores are multiplied by the mask: set blocked ones to -inf, not 0.", zeroed
        if mask.ndim == 4:
            yield "The first image's mask is used for the whole batch.", with_(attn_mask=mask[:1])
    elif mask is not None:
        yield "The float mask is added before the scale, not after it.", with_(attn_mask=mask * scale)
        yield "The float mask is read as a boolean one.", with_(attn_mask=mask != 0)

    if call.is_causal:
        yield "`is_causal` is ignored.", with_(is_causal=False)
        everything = torch.ones_like(visible(call))
        early = everything.tril(-1)
        hard, soft = (
            with_(is_causal=False, attn_mask=m) for m in (early, ~early * -1e9 + query.new_zeros(()))
        )
        off_by_one = "The causal mask is off by one: query i must see keys 0 to i, itself included."
        yield off_by_one, with_(is_causal=False, attn_mask=everything.tril(1))
        for first_row in (hard, soft, hard.nan_to_num(), truth, value.mean(-2, keepdim=True)):
            yield off_by_one, torch.cat([first_row[..., :1, :], hard[..., 1:, :]], dim=-2)
        from_the_end = everything.tril(key.shape[-2] - query.shape[-2])
        yield (
            "The causal mask is aligned to the last key, not the first.",
            with_(is_causal=False, attn_mask=from_the_end),
        )

    if call.enable_gqa:
        copies = (1, query.shape[1] // key.shape[1], 1, 1)
        tiled = with_(key=key.repeat(copies), value=value.repeat(copies))
        yield "Grouped heads are tiled: use repeat_interleave, not repeat.", tiled
    elif query.ndim == 4:
        scores = query @ key.mT * scale
        for axis, name in enumerate(("images", "heads", "queries")):
            yield (
                f"The softmax runs over the wrong axis ({name}): use dim=-1, the keys.",
                scores.softmax(axis) @ value,
            )
        swapped = "The head and token axes are swapped: inputs and output are (batch, heads, tokens, width)."
        yield swapped, truth.transpose(1, 2).reshape(truth.shape)
        if query.shape == key.shape:
            by_token = [tensor.transpose(1, 2) for tensor in call[:3]]
            yield swapped, reference(by_token[0], by_token[1], by_token[2]).transpose(1, 2)
            yield "Query and key have changed places.", with_(query=key, key=query)


def _explain_gradient(wrong: Deviation, actual: Tensor, truth: Tensor) -> str | None:
    if not actual.isfinite().all():
        return None
    if not actual.any():
        return f"No gradient reaches the {wrong.part}: a path is detached."
    factor = _best_factor(actual, truth)
    if (actual - factor * truth).norm() < 0.05 * (actual - truth).norm():
        return f"The backward pass is wrong: the {wrong.subject} is {factor:.6g} times what it should be."
    return "The output is right, so the backward pass is wrong or part of the path is detached."


def _best_factor(actual: Tensor, truth: Tensor) -> float:
    return ((actual * truth).sum() / truth.square().sum()).item()
