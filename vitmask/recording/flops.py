"""`count_flops`: the floating-point operations of one image's forward pass, as papers count them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from vitmask.attention._compat import map_tensors
from vitmask.attention.adapter import Adapter
from vitmask.attention.backends.reference import reference
from vitmask.attention.call import Call
from vitmask.attention.observing import observing
from vitmask.numerics._compat import CPU_FUSED_ATTENTION
from vitmask.numerics.precision import autocast_to, keeping_modes, without_side_effects
from vitmask.recording.replay import Replay, logits_in


def count_flops(replay: Replay) -> int | None:
    """The FLOPs per image in eval mode, or None if the model does not run under torch's counter.

    Products and convolutions count, with a multiply-add as two. Attention counts in full, whatever a mask
    blocks. It leaves the random state and the modules' modes as they were.
    """
    from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

    def fused_attention(
        query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any
    ) -> int:
        return sdpa_flop_count(query, key, value)

    counter = FlopCounterMode(display=False, custom_mapping={CPU_FUSED_ATTENTION: fused_attention})

    def attend(site: str, backend: Adapter, call: Call) -> Tensor:
        if backend.name == "flex":  # torch's compiled kernel fails under its counter
            return reference(*call)
        before, output = counter.get_total_flops(), backend(call)
        if counter.get_total_flops() == before and not backend.variant:  # a kernel that torch cannot see into
            reference(*call)
        return output

    model, device = replay.model, next(replay.model.parameters()).device
    with suppress(Exception), without_side_effects(device), keeping_modes(model), torch.no_grad():
        model.eval()
        with observing(model, attend, defers=True), autocast_to(device, replay.dtype), counter:
            logits = logits_in(replay.forward(map_tensors(torch.clone, replay.inputs)))
        return counter.get_total_flops() // len(logits) if logits is not None else None
    return None
