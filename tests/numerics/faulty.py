"""Hand-written attention with switchable faults. Runs load it by path, with attention.fault=NAME+NAME."""

import torch
import torch.nn.functional as F


def scale_gradient(tensor, factor):
    return tensor * factor + (tensor * (1 - factor)).detach()


def attention(
    q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False, fault=""
):
    faults = fault.split("+")
    if "scale argument ignored" in faults or scale is None:
        scale = q.shape[-1] ** -0.5
    scale = {"no_scale": 1.0, "scale twice": scale**2, "subtle_scale": scale * 1.0005}.get(fault, scale)
    if enable_gqa:
        copies = q.shape[1] // k.shape[1]
        k, v = (
            t.repeat(1, copies, 1, 1) if "tiled" in faults else t.repeat_interleave(copies, 1) for t in (k, v)
        )
    if "axes" in faults:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    if "in place" in faults:
        q, scale = q.mul_(scale), 1.0
    if "subtle_backward" in faults:
        k = scale_gradient(k, 1.001)
    if "batch leak" in faults:
        v = v + 1e-3 * v.mean(0)

    scores = q @ k.mT * scale
    if "clamped" in faults:
        scores = scores.clamp(-50, 50)
    if "long rows cut" in faults:
        scores = scores.masked_fill(torch.arange(k.shape[-2]) >= 512, -torch.inf)
    if is_causal:
        diagonal = ("sees next" in faults) - ("not itself" in faults)
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:]).tril(diagonal).bool(), -torch.inf)
    if attn_mask is not None and "mask ignored" not in faults:
        if "first head's mask" in faults and attn_mask.ndim == 4:
            attn_mask = attn_mask[:, :1]
        if attn_mask.dtype != torch.bool or "mask added" in faults:
            scores = scores + (attn_mask.detach() if "bias detached" in faults else attn_mask)
        elif "repaired" in faults:
            scores = scores + torch.zeros_like(scores).masked_fill(~attn_mask, -torch.inf)
        else:
            fill = -1e9 if "-1e9" in faults else -20 if "weak fill" in faults else -torch.inf
            scores = scores.masked_fill(attn_mask if "inverted" in faults else ~attn_mask, fill)

    weights = scores.softmax(-2 if "wrong_axis" in faults else -1)
    if "unstable" in faults:
        weights = scores.exp() / scores.exp().sum(-1, keepdim=True)
    if "repaired" in faults:
        weights = weights.nan_to_num()
    if "detached" in faults:
        weights = weights.detach()
    if "not rescaled" in faults:
        weights = weights * (torch.rand_like(weights) >= dropout_p)
    elif "output dropout" not in faults:
        weights = F.dropout(weights, 0.01 if "always dropout" in faults else dropout_p)
    output = weights @ v
    if "output dropout" in faults:
        output = F.dropout(output, dropout_p)
    if "bf16 only" in faults and q.dtype == torch.bfloat16:
        output = output * 1.2
    return output.transpose(1, 2) if "axes" in faults else output
