"""A model's design: the settings that rebuild its architecture, which a checkpoint carries."""

import shlex
from typing import Any

from vitmask.errors import ConfigError, WeightsError
from vitmask.models.weights import Weights
from vitmask.settings import ModelSettings
from vitmask.settings.keys import targets_in

_NOT_ARCHITECTURE = {"weights", "follow_weights", "use_ema", "new_head", "num_classes", "grad_checkpointing"}


def choose_design(
    model: ModelSettings, weights: Weights | None, image_size: int | tuple[int, int] | None = None
) -> dict[str, Any]:
    """The user's settings, on top of those that came with the weights."""
    chosen = {key: value for key, value in model.changed().items() if key not in _NOT_ARCHITECTURE}
    chosen["name"] = model.name
    if image_size and not model.target:
        size = image_size if isinstance(image_size, int) else list(image_size)
        if chosen.setdefault("img_size", size) != size:
            raise ConfigError(
                f"model.img_size={chosen['img_size']} and data.image_size={size} differ. Set one."
            )
    if weights is None:
        return chosen
    stored = weights.design
    # Under its own name a model keeps its settings. Under another, a misfit must show as one.
    same_model = stored.get("name") == model.name and not weights.hugging_face
    if not (same_model or (model.follow_weights and stored)) or (model.target and "_target_" not in stored):
        return weights.required | chosen
    design = stored | chosen | {"name": stored["name"]}
    if foreign := [key for key in targets_in(design) if key not in targets_in(chosen)]:
        overrides = shlex.join(f"model.{key}={targets_in(design)[key]}" for key in foreign)
        raise WeightsError(
            f"{weights.source} is for a model of your own, and loading weights never runs code that they "
            f"name. If you trust it, add {overrides}"
        )
    return design
