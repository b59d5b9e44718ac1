"""Load weights into a model, all of them or none."""

import math
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer, naflexvit
from torch import Tensor, nn

from vitmask.attention.parameters import BACKEND, is_in_backend
from vitmask.errors import WeightsError
from vitmask.models.weights import CLASSIFIER, Weights, unwrapped
from vitmask.settings import backend_title
from vitmask.terminal import some_of


def attention_heads(model: nn.Module) -> int | None:
    return next(
        (vars(module)["num_heads"] for module in model.modules() if "num_heads" in vars(module)), None
    )


def load_weights(model: nn.Module, weights: Weights, *, new_head: bool = False) -> list[str]:
    """Returns a note on each thing that was adapted. With `new_head`, the model keeps its classifier."""
    # A model of the user's may itself keep everything under `model.`, which the weights' keys have lost.
    keys = dict(zip(unwrapped(tensors := model.state_dict()), tensors, strict=True))
    own, state = {name: tensors[key] for name, key in keys.items()}, dict(weights.state)
    notes = [f"without {some_of(weights.unused)}, which no classifier uses"] if weights.unused else []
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

    if lost := [key for key in state if is_in_backend(key) and key not in own]:
        trained = f"with {backend_title(weights.attention)}" if weights.attention else "with them"
        raise WeightsError(
            f"This attention has no place for {some_of(lost, 3)} in {weights.source}, so those weights would "
            f"be lost. It was trained {trained}: leave out the attention keys to follow that, or choose it."
        )
    first_key: dict[int, str] = {}  # an instance that all sites share has one tensor under several keys
    for key, tensor in own.items():
        first = first_key.setdefault(tensor.data_ptr(), key)
        if is_in_backend(key) and {first, key} <= state.keys() and not torch.equal(state[first], state[key]):
            raise WeightsError(
                f"{weights.source} has its own {key} for each site, and this attention shares one, so those "
                "weights would be lost. Choose the class, and not an instance of it."
            )
    if fresh := [key for key in own if is_in_backend(key) and key not in state]:
        kinds = dict.fromkeys(key.partition(f"{BACKEND}.")[2] for key in fresh)
        notes.append(f"the attention's {', '.join(kinds)} start fresh ({some_of(fresh, 2)})")
        state |= {key: own[key] for key in fresh}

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
    model.load_state_dict({keys[name]: tensor for name, tensor in state.items()})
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
