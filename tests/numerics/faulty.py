"""Hand-written attention with one switchable fault. Runs load it by path, with +attention.fault=NAME."""

import torch
import torch.nn.functional as F


def scale_gradient(tensor, factor):
    return tensor * factor + (tensor * (1 - factor)).detach()


def attention(
    q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False, fault=""
):
    if fault == "scale argument ignored" or scale is None:
        scale = q.shape[-1] ** -0.5
    scale = {"no_scale": 1.0, "scale twice": scale**2, "subtle_scale": scale * 1.0005}.get(fault, scale)
    if enable_gqa:
        copies = q.shape[1] // k.shape[1]
        k, v = (
            t.repeat(1, copies, 1, 1) if fault == "tiled" else t.repeat_interleave(copies, 1) for t in (k, v)
        )
    if fault == "axes":
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    if fault == "in place":
        q, scale = q.mul_(scale), 1.0
    if fault == "subtle_backward":
        k = scale_gradient(k, 1.001)
    if fault == "batch leak":
        v = v + 1e-3 * v.mean(0)

    scores = q @ k.mT * scale
    if fault == "clamped":
        scores = scores.clamp(-50, 50)
    if fault == "long rows cut":
        scores = scores.masked_fill(torch.arange(k.shape[-2]) >= 512, -torch.inf)
    if is_causal:
        diagonal = {"sees next": 1, "not itself": -1}.get(fault, 0)
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal)
    if attn_mask is not None and fault != "mask ignored":
        if fault == "first head's mask" and attn_mask.ndim == 4:
            attn_mask = attn_mask[:, :1]
        if attn_mask.dtype != torch.bool or fault == "mask added":
            scores = scores + (attn_mask.detach() if fault == "bias detached" else attn_mask)
        elif fault == "repaired":
            scores = scores + torch.zeros_like(scores).masked_fill(~attn_mask, -torch.inf)
        else:
            fill = {"-1e9": -1e9, "weak fill": -20}.get(fault, -torch.inf)
            scores = scores.masked_fill(attn_mask if fault == "inverted" else ~attn_mask, fill)

    weights = scores.softmax(-2 if fault == "wrong_axis" else -1)
    if fault == "unstable":
        weights = scores.exp() / scores.exp().sum(-1, keepdim=True)
    if fault == "repaired":
        weights = weights.nan_to_num()
    if fault == "detached":
        weights = weights.detach()
    if fault == "not rescaled":
        weights = weights * (torch.rand_like(weights) >= dropout_p)
    elif fault != "output dropout":
        weights = F.dropout(weights, 0.01 if fault == "always dropout" else dropout_p)
    output = weights @ v
    if fault == "output dropout":
        output = F.dropout(output, dropout_p)
    if fault == "bf16 only" and q.dtype == torch.bfloat16:
        output = output * 1.2
    return output.transpose(1, 2) if fault == "axes" else output
