"""`vitmask eval`"""

from functools import partial

from omegaconf import DictConfig

from vitmask.cli.compose import output_dir, run_hydra, settings_of
from vitmask.cli.overrides import CommandLine
from vitmask.errors import ConfigError
from vitmask.terminal import say

HELP = """\
usage: vitmask eval model.weights=WEIGHTS [KEY=VALUE ...]

Score weights on the validation split, and write predictions.csv. It takes the keys of `vitmask train`.

  vitmask eval model.weights=outputs/RUN attention=masked_safe
  vitmask eval data=imagenet data.root=PATH model.weights=google/vit-base-patch16-224

WEIGHTS is a run directory, a checkpoint, a weights file, or a Hub id of timm or of a Hugging Face ViT.
The architecture, the attention and the preprocessing follow the weights, unless you choose others."""


def run(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        say(HELP)
        return 0
    line = CommandLine.parse(arguments)
    if "from_run" in line.keys:
        raise ConfigError(
            "from_run is for `vitmask train`. To score a run, set model.weights to its directory."
        )
    run_hydra(partial(_job, line), line)
    return 0


def _job(line: CommandLine, config: DictConfig) -> None:
    path, settings = output_dir(), settings_of(config)
    if settings.model.weights is None:
        raise ConfigError(
            "There is nothing to score. Set model.weights to a run directory, a file or a Hub id."
        )
    from vitmask.cli.launch import launch

    launch(
        "eval",
        settings,
        path,
        ["vitmask", "eval", *line.overrides, *line.written_flags()],
        isolate=line.is_sweep,
    )
