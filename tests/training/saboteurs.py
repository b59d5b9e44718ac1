"""Backends that misbehave on cue. Runs load them by path."""

import os
import signal

import torch
import torch.nn.functional as F

_training_calls = 0


def at_step(q, k, v, attn_mask=None, dropout_p=0.0, action="raise", step=3, rank=0):
    """For two layers and a batch of 12 or 6, with probes off."""
    global _training_calls
    output = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p)
    _training_calls += q.requires_grad and len(q) > 2
    if _training_calls <= 2 * (step - 1) or int(os.environ.get("RANK", 0)) != rank:
        return output
    if action == "raise":
        raise ZeroDivisionError("the real error")
    if action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "nan_backward":
        return output + (v * 0).abs().sqrt()
    return output * torch.nan


_inputs_seen = {}


def on_one_input(q, k, v):
    """NaN for the third training input. A replay meets it again only if the weights have not moved."""
    is_third = (
        q.requires_grad and len(q) > 2 and _inputs_seen.setdefault(q.sum().item(), len(_inputs_seen)) == 2
    )
    return F.scaled_dot_product_attention(q, k, v) * (torch.nan if is_third else 1)


def ignores_everything(q, k, v):
    return torch.zeros_like(v)


def wrong_shape(q, k, v):
    return v.transpose(1, 2)
