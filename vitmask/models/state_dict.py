"""Load weights into a model, all of them or none."""

import math
from typing import Any

from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer, naflexvit
from torch import Tensor, nn

from vitmask.errors import WeightsError
from vitmask.models.weights import CLASSIFIER, Weights
from vitmask.terminal import some_of


def attention_heads(model: nn.Module) -> int | None:
    return next(
        (vars(module)["num_heads"] for module in model.modules() if "num_heads" in vars(module)), None
    )


def load_weights(model: nn.Module, weights: Weights, *, new_head: bool = False) -> list[str]:
    """Returns a note on each thing that was adapted. With `new_head`, the model keeps its classifier."""
    own, state, notes = model.state_dict(), dict(weights.state), []
    if new_head:
        state = {key: tensor for key, tensor in state.items() if not CLASSIFIER.fullmatch(key)}
        state |= {key: tensor for key, tensor in own.items() if CLASSIFIER.fullmatch(key)}
    was_native = any(key.startswith("embeds.") for key in state)
    if was_native and not isinstance(model, naflexvit.NaFlexVit):
        raise WeightsError(f"{weights.source} was trained on images of their own shape. Add input=native.")
    if isinstance(model, naflexvit.NaFlexVit) and not was_native:
        state = naflexvit.checkpoint_filter_fn({key: tensor.clone() for key, tensor in state.items()}, model)
    if (positions := _resized_positions(model, state)) is not None:
        notes.append(f"positions resized from {state['pos_embed'].shape[1]} to {positions.shape[1]} tokens")
        state["pos_embed"] = positions

    misfits = [key for key in own if key in state and state[key].shape != own[key].shape]
    problems = {
        "missing": [key for key in own if key not in state],
        "unused": [key for key in state if key not in own],
        "of another shape": [
            f"{key} {tuple(state[key].shape)}, not {tuple(own[key].shape)}" for key in misfits
        ],
    }
    lines = [f"  {kind}: {some_of(keys, 3)}" for kind, keys in problems.items() if keys]
    if not lines and weights.heads not in (None, attention_heads(model)):
        lines = [f"  they have {weights.heads} attention heads, and the model has {attention_heads(model)}"]
    if lines:
        remedy = (
            "Leave out the model keys to follow them." if weights.design else "Set model.name to their model."
        )
        raise WeightsError(
            "\n".join([f"The weights in {weights.source} do not fit the model:", *lines, remedy])
        )
    model.load_state_dict(state)
    return notes


def _resized_positions(model: Any, state: dict[str, Tensor]) -> Tensor | None:
    """For fine-tuning at another image size."""
    if not isinstance(model, VisionTransformer) or model.pos_embed is None or "pos_embed" not in state:
        return None
    old, new = state["pos_embed"], model.pos_embed
    prefix = 0 if model.no_embed_class else model.num_prefix_tokens
    if old.shape == new.shape or old.shape[2:] != new.shape[2:] or math.sqrt(old.shape[1] - prefix) % 1:
        return None
    return resample_abs_pos_embed(old, list(model.patch_embed.grid_size), num_prefix_tokens=prefix)
