"""`masked_safe` in an ONNX export: standard operators, which any runtime has.

The output keeps its guarantees on masked rows and padding. Memory is the runtime's, so it is quadratic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitmask.attention.backends.masked_safe.kernel import KernelCall
from vitmask.attention.call import without_autocast
from vitmask.attention.masks import allowed_by


def attend_in_onnx(call: KernelCall) -> Tensor:
    """The output, in float32 or wider until the end. It is for inference: its gradient is not safe."""
    wide = torch.promote_types(call.query.dtype, torch.float32)
    query, key, value = (tensor.to(wide) for tensor in call[:3])
    allowed = _allowed(call)
    with without_autocast(query.device):
        scores = (query * call.scale) @ key.transpose(2, 3)
        if allowed is not None:
            if call.mask is not None and call.mask.is_floating_point():
                bias = call.mask.to(torch.promote_types(call.mask.dtype, wide))
                bias = torch.where(allowed, bias, -torch.inf)
                # Softmax ignores a shift, but a row of -1e9 would round the scores away when added to them.
                scores = scores + (bias - bias.amax(3, keepdim=True)).to(wide)
            scores = torch.where(allowed, scores, -torch.inf)
            value = torch.where(allowed.any(2).unsqueeze(3), value, 0.0)
        weights = scores.softmax(3)
        output = (F.dropout(weights, call.dropout_p) if call.dropout_p else weights) @ value
    if allowed is not None:
        output = torch.where(allowed.any(3, keepdim=True), output, 0.0)
    return output.to(call.query.dtype)


def _allowed(call: KernelCall) -> Tensor | None:
    allowed = None if call.mask is None else allowed_by(call.mask)
    if not call.is_causal:
        return allowed
    rows, columns = (torch.arange(tensor.shape[2], device=tensor.device) for tensor in call[:2])
    past = (rows[:, None] >= columns)[None, None]
    return past if allowed is None else allowed & past
