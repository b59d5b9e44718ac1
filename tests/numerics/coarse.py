"""Attention whose arithmetic, or whose behaviour in one dtype, sets it apart. Runs load it by path."""

import torch
import torch.nn.functional as F


def cast_to_half(q, k, v, attn_mask=None, is_causal=False, scale=None, dtype="bfloat16", factor=1.0):
    """As wrappers of flash-attn do."""
    half = q.dtype if q.dtype.itemsize == 2 else getattr(torch, dtype)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(half)
    scale = factor * (scale or q.shape[-1] ** -0.5)
    inputs = (tensor.to(half) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*inputs, attn_mask, is_causal=is_causal, scale=scale).to(q.dtype)


def to_tf32(tensor, truncate):
    bits = tensor.float().contiguous().view(torch.int32)
    return ((bits + (0 if truncate else 0x1000)) & ~0x1FFF).view(torch.float32)


class Tf32Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, truncate):
        ctx.save_for_backward(a, b)
        ctx.truncate = truncate
        return to_tf32(a, truncate) @ to_tf32(b, truncate)

    @staticmethod
    def backward(ctx, grad):
        a, b, grad = (to_tf32(tensor, ctx.truncate) for tensor in (*ctx.saved_tensors, grad))
        return grad @ b.mT, a.mT @ grad, None


def in_tf32(q, k, v, attn_mask=None, scale=None, truncate=True, factor=1.0):
    """As `tl.dot` computes by default, or, without `truncate`, cuBLAS."""
    with torch.autocast("cpu", enabled=False):
        scores = (
            Tf32Product.apply(q.float(), k.float().mT, truncate) * factor * (scale or q.shape[-1] ** -0.5)
        )
        if attn_mask is not None:
            is_bool = attn_mask.dtype == torch.bool
            scores = scores.masked_fill(~attn_mask, -torch.inf) if is_bool else scores + attn_mask.float()
        return Tf32Product.apply(scores.softmax(-1), v.float(), truncate).to(q.dtype)


def wrong_in_half(q, k, v, attn_mask=None, is_causal=False, scale=None, fault=""):
    if q.dtype.itemsize == 2:
        scale = None if fault == "scale ignored" else scale
        scale = 1.01 * (scale or q.shape[-1] ** -0.5) if fault == "scale off" else scale
        is_causal = is_causal and fault != "not causal"
    if fault == "mask ignored under autocast" and torch.is_autocast_enabled("cpu"):
        attn_mask = None
    return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal, scale=scale)


def undone_by_autocast(q, k, v):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    return (scores.softmax(-1) @ v.float()).to(v.dtype)


def wrong_with_dropout(q, k, v, dropout_p=0.0, fault=""):
    weights = (q @ k.mT * (1.0 if dropout_p and fault == "scale" else q.shape[-1] ** -0.5)).softmax(-1)
    if fault == "not rescaled":
        return (weights * (torch.rand_like(weights) > dropout_p)) @ v
    return F.dropout(weights, dropout_p) @ v
