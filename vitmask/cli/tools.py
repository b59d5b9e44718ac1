"""The commands that start no run: `check`, `compare`, `dashboard`, `export`, `predict`, `maps` and `pack`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from vitmask.cli.compose import compose, instantiate
from vitmask.cli.earlier_runs import register_stored, using_weights, with_attention_of_weights
from vitmask.cli.overrides import CommandLine
from vitmask.distributed.cluster import RankAddress
from vitmask.errors import ConfigError, DataError
from vitmask.runs.commands import key_of
from vitmask.runs.directory import RunDirectory
from vitmask.settings import Settings
from vitmask.targets import import_and_freeze
from vitmask.terminal import console, say, warn

if TYPE_CHECKING:
    from vitmask.numerics import CheckReport

_CHECK_HELP = """\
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
_KEYS_OF_A_MODEL = ("model", "input", "experiment", "attention.sites")
_GRADE_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red"}


def check(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        say(_CHECK_HELP)
        return 0
    arguments = [f"{arg[2:]}=true" if arg[:2] == "--" and arg[2:] in _SWITCHES else arg for arg in arguments]
    config = compose([f"++{arg.lstrip('+')}" if key_of(arg) in _SWITCHES else arg for arg in arguments])
    strict, variant = (config.pop(name, False) for name in _SWITCHES)
    if not isinstance(strict, bool) or not isinstance(variant, bool):
        raise ConfigError("strict and variant are true or false.")
    config = with_attention_of_weights(config, arguments)
    # No data is read, so a recipe's data.root need not be given.
    settings = Settings.parse(config | {"data": {"image_size": config["data"]["image_size"]}})
    if settings.attention.name == "stock":
        raise ConfigError("attention=stock swaps nothing in, so there is no backend to check. Choose one.")
    in_model = any(key_of(argument).startswith(_KEYS_OF_A_MODEL) for argument in arguments)
    report = _check_backend(settings, variant, strict, in_model)
    table = Text(report.table(max(console.width, 100)))
    for grade, colour in _GRADE_COLOURS.items():
        table.highlight_regex(f"(?m)^  {grade} ", colour)
    console.print(table, soft_wrap=True)
    return 0 if report.ok else 1


def _check_backend(settings: Settings, variant: bool, strict: bool, in_model: bool) -> "CheckReport":
    from vitmask import check_attention
    from vitmask.attention.registry import load_attention
    from vitmask.distributed.devices import find_hardware
    from vitmask.distributed.resources import limit_threads

    limit_threads()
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
    from vitmask.models.build import example_model
    from vitmask.numerics.checks.suite import check_in_model

    return check_in_model(attention, *example_model(settings, device, instantiate), strict=strict)


def compare(
    dirs: list[Path],
    baseline: str | None = None,
    out: Path | None = None,
    margin: float | None = None,
    wandb: bool | None = None,
    best_of: str | None = None,
) -> None:
    """Print a comparison and write its report. Unless `wandb` says, W&B gets it if it has the runs."""
    verdicts = import_and_freeze("vitmask.comparison.verdicts")
    from vitmask.comparison.publishing import logger_of, publish
    from vitmask.comparison.report import write_report
    from vitmask.comparison.tables import print_comparison
    from vitmask.runs.results import reserved

    # The runs are read under the lock, so the command that writes last has seen the most.
    with reserved(folder := out or (dirs[0] if len(dirs) == 1 else Path("comparison"))):
        print_comparison(comparison := verdicts.compare(dirs, baseline, margin, best_of))
        plots = write_report(comparison, folder)
    say(f"Report: {folder / 'report.html'}", "bold")
    if wandb or (wandb is None and logger_of(comparison).get("name") == "wandb"):
        try:
            publish(comparison, plots, folder)
        except Exception as error:
            warn(f"W&B did not get the comparison ({error}). `vitmask compare --wandb` tries again.")


def dashboard(project: str | None, entity: str | None, dry_run: bool) -> None:
    from vitmask.comparison.publishing import SECTIONS, build_workspace
    from vitmask.runs.wandb_access import offline_reason, project_name

    workspace = build_workspace(entity or os.environ.get("WANDB_ENTITY", ""), project_name(project))
    if dry_run:
        say(f"{workspace.name}, in the project {workspace.project}, with runs grouped by backend")
        say("\n".join(f"  {name}  {', '.join(metrics)}" for name, metrics in SECTIONS.items()))
        return
    if reason := offline_reason():
        raise ConfigError(
            f"A workspace is saved on W&B's server, but W&B is offline because {reason}. "
            "Run `wandb login` and unset WANDB_MODE, or list the panels with --dry-run."
        )
    import wandb

    try:
        workspace.entity = workspace.entity or wandb.Api().default_entity
        say(f"Saved: {workspace.save().url}")
    except Exception as error:
        raise ConfigError(
            f"W&B did not save the workspace: {error}. The project must exist, so log a run to it first."
        ) from error


def export(run_dir: Path, target: Path, ema: bool) -> None:
    run, checkpoint = None, run_dir.expanduser()
    if checkpoint.parent.name == "checkpoints" or not checkpoint.is_file():
        run, checkpoint = RunDirectory.with_checkpoint(checkpoint)

    from vitmask.models.export import export
    from vitmask.models.trained import read_trained

    weights = read_trained(checkpoint, ema=ema)
    of_run = (
        {"input": run.read()["config"]["input"], "probed_as_softmax": _probed_as_softmax(run)} if run else {}
    )
    exported = export(weights, target := target.expanduser(), **of_run)
    if weights.preprocessing.get("prepared"):
        warn("Your Dataset normalised the images by itself, so the export cannot say how.")
    say(f"Exported {checkpoint} to {target}.")
    if exported.has_run:
        say("It gives the same logits from:")
    else:
        say("It has the same tensors and settings. Your own code was not run, so pass it in:")
    say("\n".join(f"  {call}" for call in exported.calls))
    if exported.no_library:
        say(f"timm and transformers cannot load it: {exported.no_library}.")


def _probed_as_softmax(run: RunDirectory) -> bool:
    """Whether the probes have shown the run's backend to compute what SDPA does."""
    sites = [site for row in run.probes.read() for site in row["sites"].values()]
    return bool(sites) and not any(
        "judged_against" in s or (s.get("float32_budget_used") or 2) > 1 for s in sites
    )


def predict(run_dir: str, overrides: list[str], top: int) -> None:
    images, overrides = _images_and_overrides(overrides)
    if not images:
        raise DataError("There is nothing to classify. Name one or more image files after RUN_DIR.")
    overrides, config_name = using_weights(run_dir, overrides, without=["data"])
    settings = Settings.parse(with_attention_of_weights(compose(overrides, config_name), overrides))

    from vitmask.training.job import Job
    from vitmask.training.predict import predict

    job = Job("eval", settings, Path(), ["vitmask", *sys.argv[1:]], instantiate)
    for image, guesses in zip(images, predict(job, images, top), strict=True):
        say(_one_line(str(image)), "bold")
        say("\n".join(f"  {share:6.1%}  {_one_line(name)}" for name, share in guesses))


def _one_line(text: str) -> str:
    """The text with escapes for line breaks, and for whatever else a terminal would act on."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _images_and_overrides(arguments: list[str]) -> tuple[list[Path], list[str]]:
    images = [Path(argument) for argument in arguments if "=" not in argument or os.path.isfile(argument)]
    if missing := [image for image in images if not image.is_file()]:
        raise DataError(f"There is no image {missing[0]}. Name image files, such as photos/*.jpg.")
    return images, [argument for argument in arguments if Path(argument) not in images]


def maps(run_dir: Path, overrides: list[str], out: Path | None, query: list[int] | None) -> None:
    run, checkpoint = RunDirectory.with_checkpoint(run_dir)
    images, overrides = _images_and_overrides(overrides)
    unused = ["callbacks", "logger", "checkpoint", "trainer", "augment", *(["data"] if images else [])]
    line = CommandLine(overrides)
    config = compose(overrides, register_stored(run, line, without=unused))
    config["model"] |= {"weights": str(checkpoint), "follow_weights": True, "new_head": False}
    config["model"]["use_ema"] &= "model.use_ema" in line.keys
    folder = out or run.path / "maps"

    from vitmask.runs.maps import write_maps
    from vitmask.training.job import Job
    from vitmask.training.maps import measure_maps

    job = Job("eval", Settings.parse(config), folder, ["vitmask", *sys.argv[1:]], instantiate)
    measured, left_out = measure_maps(job, images, (query[0], query[1]) if query else None)
    for reason, sites in left_out.items():
        warn(f"There is no map of {sites}: {reason}.")
    for file in write_maps(measured, job.settings.attention.title, folder):
        say(f"Wrote {file}")


def pack(
    source: Path,
    target: Path,
    short_side: int | None,
    shard_size: int,
    workers: int | None,
    max_pixels: int,
    label_column: str | None = None,
) -> None:
    from vitmask.data.packing import pack
    from vitmask.distributed.resources import cores_of_rank
    from vitmask.distributed.signals import StopSignals

    with StopSignals():
        options = {"shard_size": shard_size, "workers": workers or cores_of_rank(1), "max_pixels": max_pixels}
        pack(
            source.expanduser().absolute(),
            target.expanduser(),
            short_side=short_side,
            label_column=label_column,
            **options,
        )
