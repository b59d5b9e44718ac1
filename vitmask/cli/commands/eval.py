"""`vitmask eval`"""

from functools import partial

from omegaconf import DictConfig

from vitmask.cli.composing import is_sweep, output_dir, run_hydra, settings_of
from vitmask.errors import ConfigError
from vitmask.terminal import say

HELP = """\
usage: vitmask eval model.weights=WEIGHTS [KEY=VALUE ...]

Score weights on the validation split, and write predictions.csv. It takes the keys of `vitmask train`.

  vitmask eval model.weights=outputs/RUN attention=masked_safe
  vitmask eval data=imagenet data.root=PATH model.weights=google/vit-base-patch16-224

WEIGHTS is a run directory, a checkpoint, a weights file, or a Hub id of timm or of a Hugging Face ViT.
The architecture and the preprocessing follow the weights, unless you set model.name or data.crop_pct."""


def run(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        say(HELP)
        return 0
    run_hydra(partial(_job, arguments), arguments)
    return 0


def _job(arguments: list[str], config: DictConfig) -> None:
    path, settings = output_dir(), settings_of(config)
    if settings.model.weights is None:
        raise ConfigError(
            "There is nothing to score. Set model.weights to a run directory, a file or a Hub id."
        )
    from vitmask.cli.launching import launch

    launch("eval", settings, path, ["vitmask", "eval", *arguments], isolate=is_sweep(arguments))
