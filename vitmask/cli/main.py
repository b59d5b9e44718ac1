"""The `vitmask` command: its subcommands and their options, and how an error is printed."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import vitmask
from vitmask.cli import tools, train
from vitmask.errors import Interrupted
from vitmask.failures import Failure
from vitmask.settings.keys import DEFAULTS
from vitmask.targets import forget_files
from vitmask.terminal import outliving_the_reader, report

# These parse their own arguments, which are Hydra's, and have help texts of their own.
_HYDRA_COMMANDS: dict[str, tuple[Callable[[list[str]], int | None], str]] = {
    "train": (train.train, "train a model; with -m, run a sweep and compare its backends"),
    "eval": (train.evaluate, "score a run, or other weights, on the validation split"),
    "check": (tools.check, "test one attention backend against float64"),
}


@outliving_the_reader()
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that attention.fn=module.name finds a file here, as with python -m
    forget_files()
    try:
        return _run(list(sys.argv[1:] if argv is None else argv)) or 0
    except Interrupted as stop:
        return stop.exit_code
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        failure = Failure.of(error)
        report(failure.message, failure.traceback)
        return 1


def _run(arguments: list[str]) -> int | None:
    if arguments and arguments[0] in _HYDRA_COMMANDS:
        return _HYDRA_COMMANDS[arguments[0]][0](arguments[1:])
    parser = _parser()
    known, rest = parser.parse_known_args(arguments)
    options = vars(known)
    if rest and "overrides" not in options:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.get("overrides", []).extend(rest)  # argparse leaves those that follow an option
    return options.pop("run")(**options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vitmask", description=vitmask.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (_, summary) in _HYDRA_COMMANDS.items():
        commands.add_parser(name, help=summary)

    def command(run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            run.__name__, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        added.set_defaults(run=run)
        return added

    resume = command(train.resume, "continue a stopped run from its stored config")
    resume.add_argument("run_dir", type=_path, metavar="RUN_DIR")
    resume.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as trainer.devices=4")
    resume.add_argument("--config-dir", metavar="DIR", help="where a logger= or callbacks= of your own is")

    export = command(tools.export, "write a run's weights as a folder for load_model, timm or transformers")
    export.add_argument("run_dir", type=_path, metavar="RUN_DIR", help="or one of its checkpoints")
    export.add_argument("target", type=_path, metavar="DST")
    export.add_argument("--ema", action="store_true", help="export the averaged weights")

    predict = command(tools.predict, "print the likeliest classes of each image")
    predict.add_argument("run_dir", metavar="RUN_DIR", help="or a checkpoint, an export or a Hub id")
    predict.add_argument(
        "overrides", nargs="+", metavar="IMAGE | KEY=VALUE", help="a key such as model.use_ema=true"
    )
    predict.add_argument(
        "--top", type=_positive(int), default=5, metavar="N", help="classes to show (default: %(default)s)"
    )

    compare = command(tools.compare, "give a verdict and a report from runs or sweeps")
    compare.add_argument("dirs", type=_path, nargs="+", metavar="DIR")
    compare.add_argument(
        "--baseline",
        metavar="LABEL",
        help="the arm to compare with (default: sdpa, or the first swept value)",
    )
    compare.add_argument(
        "--out", type=_path, metavar="DIR", help="default: DIR if it is one sweep, else comparison/"
    )
    compare.add_argument(
        "--margin",
        type=_positive(float),
        help="top-1 points that count as no difference (default: the sweep's, or 0.5)",
    )
    compare.add_argument(
        "--best-of", metavar="KEY", help="judge each arm at its best value of this key, such as optim.lr"
    )
    compare.add_argument("--wandb", action="store_true", help="also log it to the runs' W&B project")

    maps = command(tools.maps, "draw where each layer and head of a run looks")
    maps.add_argument("run_dir", type=_path, metavar="RUN_DIR", help="or one of its checkpoints")
    maps.add_argument(
        "overrides", nargs="*", metavar="IMAGE | KEY=VALUE", help="default: four validation images"
    )
    maps.add_argument("--out", type=_path, metavar="DIR", help="default: maps/ in the run's directory")
    maps.add_argument(
        "--query",
        type=int,
        nargs=2,
        metavar=("ROW", "COLUMN"),
        help="default: the class token, or the middle patch",
    )

    pack = command(tools.pack, "rewrite a data set as WebDataset tar shards")
    pack.add_argument("source", type=_path, metavar="SRC")
    pack.add_argument("target", type=_path, metavar="DST")
    pack.add_argument("--short-side", type=_positive(int), metavar="N", help="shrink larger images to this")
    pack.add_argument(
        "--shard-size", type=_positive(int), default=1250, metavar="N", help="images (default: %(default)s)"
    )
    pack.add_argument("--label-column", metavar="NAME", help="as data.label_column")
    pack.add_argument("--workers", type=_positive(int), metavar="N", help="default: one per core")
    pack.add_argument(
        "--max-pixels", type=_positive(int), default=DEFAULTS["data"]["max_pixels"], metavar="N"
    )

    dashboard = command(tools.dashboard, "create the W&B workspace for comparing backends")
    dashboard.add_argument("--project", help="default: WANDB_PROJECT, or vitmask")
    dashboard.add_argument("--entity", help="default: your own")
    dashboard.add_argument("--dry-run", action="store_true", help="list the panels, and save nothing")
    return parser


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the ~ of --out=~/report


def _positive(kind: type) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (number := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return number

    return positive
