"""`vitmask check`"""

from dataclasses import replace
from typing import TYPE_CHECKING

from vitmask.cli.compose import compose
from vitmask.cli.remembered import with_attention_of_weights
from vitmask.errors import ConfigError
from vitmask.runs.commands import key_of
from vitmask.settings import Settings
from vitmask.terminal import console, say

if TYPE_CHECKING:
    from vitmask.numerics import CheckReport

HELP = """\
usage: vitmask check [KEY=VALUE ...]

Test one attention backend against float64. Exits 0 if nothing fails, and 1 otherwise.

  vitmask check attention=reference
  vitmask check attention=my_file.py:my_attention
  vitmask check attention=my_file.py:MyVariant attention.reference=my_file.py:plain model=vit_small

  strict=true               count warnings as failures
  variant=true              it is meant to differ from softmax attention, so compare it with itself
  attention.reference=...   a plain implementation that defines what is right
  model=..., input=native   check at that model's shapes, and with the options that it passes
  trainer.accelerator=cpu   leave the GPU alone"""
_SWITCHES = ("strict", "variant")
_NAME_A_MODEL = ("model", "input", "experiment", "attention.sites")
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red"}


def run(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        say(HELP)
        return 0
    arguments = [
        f"{arg[2:]}=true" if arg in (f"--{name}" for name in _SWITCHES) else arg for arg in arguments
    ]
    config = compose([f"++{arg.lstrip('+')}" if key_of(arg) in _SWITCHES else arg for arg in arguments])
    strict, variant = (config.pop(name, False) for name in _SWITCHES)
    if not isinstance(strict, bool) or not isinstance(variant, bool):
        raise ConfigError("strict and variant are true or false.")
    config = with_attention_of_weights(config, arguments)
    # No data is read, so a recipe's data.root need not be given.
    settings = Settings.parse(config | {"data": {"image_size": config["data"]["image_size"]}})
    report = _check(
        settings, variant, strict, any(key_of(arg).startswith(_NAME_A_MODEL) for arg in arguments)
    )

    from rich.text import Text

    table = Text(report.table(max(console.width, 100)))
    for grade, colour in _COLOURS.items():
        table.highlight_regex(f"(?m)^  {grade} ", colour)
    console.print(table, soft_wrap=True)
    return 0 if report.ok else 1


def _check(settings: Settings, variant: bool, strict: bool, in_model: bool) -> "CheckReport":
    from vitmask.attention.registry import load_attention
    from vitmask.distributed.devices import RankAddress, find_hardware
    from vitmask.numerics import check_attention

    device = find_hardware(settings.trainer, None).device(RankAddress())
    attention = load_attention(settings.attention.name, settings.attention.fn, settings.attention.arguments)
    attention = replace(attention, variant=attention.variant or variant)
    if not in_model:
        return check_attention(
            attention.backend,
            device=device,
            variant=attention.variant,
            strict=strict,
            reference=attention.reference,
        )
    from vitmask.cli.instantiate import instantiate
    from vitmask.models.example import example_model
    from vitmask.numerics.checks.in_model import check_in_model

    return check_in_model(attention, *example_model(settings, device, instantiate), strict=strict)
