"""`vitmask check`"""

from vitmask.cli.compose import compose
from vitmask.errors import ConfigError
from vitmask.runs.commands import key_of
from vitmask.settings import Settings
from vitmask.terminal import console, say

HELP = """\
usage: vitmask check [KEY=VALUE ...]

Test one attention backend against float64. Exits 0 if nothing fails, and 1 otherwise.

  vitmask check attention=reference
  vitmask check attention=custom attention.fn=my_file.py:my_attention

  strict=true               count warnings as failures
  variant=true              it is meant to differ from softmax attention: check only what must still hold
  trainer.accelerator=cpu   leave the GPU alone"""
_SWITCHES = ("strict", "variant")
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red"}


def run(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        say(HELP)
        return 0
    arguments = [
        f"{arg[2:]}=true" if arg in (f"--{name}" for name in _SWITCHES) else arg for arg in arguments
    ]
    config = compose([f"++{arg.lstrip('+')}" if key_of(arg) in _SWITCHES else arg for arg in arguments])
    switches = {name: config.pop(name, False) for name in _SWITCHES}
    if not all(isinstance(value, bool) for value in switches.values()):
        raise ConfigError("strict and variant are true or false.")
    settings = Settings.parse(config)

    from rich.text import Text

    from vitmask.attention.registry import load_backend
    from vitmask.distributed.devices import RankAddress, find_hardware
    from vitmask.numerics import check_attention

    device = find_hardware(settings.trainer, None).device(RankAddress())
    backend = load_backend(settings.attention.name, settings.attention.fn, settings.attention.arguments)
    report = check_attention(backend, device=device, **switches)
    table = Text(report.table(max(console.width, 100)))
    for grade, colour in _COLOURS.items():
        table.highlight_regex(f"(?m)^  {grade} ", colour)
    console.print(table, soft_wrap=True)
    return 0 if report.ok else 1
