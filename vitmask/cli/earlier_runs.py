"""What a new job takes over from an earlier run: its config, or the attention that its weights learned with.

A run may have been downloaded, so code that it names is never run until the user has named it too.
Only a run that still lies where it was trained is spared some of that.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from vitmask.cli.overrides import GROUPS, CommandLine
from vitmask.distributed.cluster import find_launcher
from vitmask.errors import ConfigError, WeightsError
from vitmask.redaction import REDACTED, REFERENCE, STAND_IN, redacted
from vitmask.runs.commands import for_shell, key_of, literal, quoted, written
from vitmask.runs.directory import RunDirectory
from vitmask.runs.exports import export_record
from vitmask.runs.resuming import lies_where_trained
from vitmask.settings.attention import addresses_in, backend_title, own_code
from vitmask.settings.keys import CONFIGS, DEFAULTS, flatten, map_strings, targets_in

_NAME = "stored_run"
_OUTPUT = "\0"  # stands for the new directory while text is escaped
# Typing the first key means it, although the stored second one would override it.
_OVERRIDDEN_BY = {"trainer.max_epochs": "max_steps", "optim.warmup_epochs": "warmup_steps"}
_KEYS_THAT_CHOOSE = {"attention", "attention.name", "attention.fn", "attention.kernel"}  # the last is sdpa's
_ONLY_FOR_TRAINING = ("callbacks", "logger", "checkpoint", "augment")
_DECIDE_SCORES = (
    "precision",
    "tf32",
    "limit_val_batches",
    "accumulate_grad_batches",
)  # of the trainer's keys
_ESCAPED_REFERENCE = re.compile(rf"\\{REFERENCE.pattern}")
_NOT_FOLLOWED = ("label", "reference", "kernel")  # a name, code, and a pin for another machine


def register_stored(
    run: RunDirectory,
    line: CommandLine,
    *,
    resuming: bool = False,
    scoring: bool = False,
    without: Iterable[str] = (),
) -> str:
    """Give Hydra the run's config, for the overrides to change as they would train.yaml. Returns its name.

    Choosing a group anew drops what the run had in that section.

    Args:
        resuming: The run goes on in its own directory. Otherwise this is a new job, in a new one.
        scoring: The job only uses the run's weights, with what that takes of its config.
        without: Sections that the job has no use for.
    """
    stored, is_own = run.config_for(run.path.absolute() if resuming else _OUTPUT), lies_where_trained(run)
    config = literal({key: stored[key] for key in DEFAULTS if key in stored})  # never a `hydra` or `defaults`
    if is_own:
        config = map_strings(config, lambda _, text: _ESCAPED_REFERENCE.sub(_if_set, text))
    config["checkpoint"]["trust_pickles"] = False
    config = map_strings(config, lambda _, text: text.replace(_OUTPUT, "${hydra:runtime.output_dir}"))
    trainer, logger = config["trainer"], config["logger"]
    if find_launcher():  # it decides the ranks, whatever they were before
        trainer |= {"devices": None, "num_nodes": None}
    elif "trainer.devices" in line.keys:
        trainer["num_nodes"] = None
    for typed in _OVERRIDDEN_BY.keys() & line.keys:
        config[typed.partition(".")[0]][_OVERRIDDEN_BY[typed]] = None
    if not resuming and logger["group"] == run.path.absolute().parent.name:  # the old sweep's
        logger["group"] = None
    if not resuming and "data.root" in line.keys:  # new data is never read as an earlier release did
        config["data"].pop("legacy_reading", None)
    if scoring:
        _keep_for_scoring(config, line)
    for group in (*GROUPS.keys() & line.keys, *without):
        config.pop(group, None)
    attention = config.get("attention", {})
    if (
        not (resuming or (scoring and is_own))
        and {f"attention.{key}" for key in own_code(attention)} - line.keys
    ):
        _require_built_in(attention, str(run.path))
    if not is_own:
        _require_trust(run, config, line)
    elif _code_in(config):
        sys.path.append(run.read()["cwd"])  # where a target such as module.name was found
    if "logger" not in config or "logger._target_" in line.keys:
        config["logger"] = {
            key: logger[key] for key in ("project", "entity", "group") if "logger" in line.keys
        }

    usual = yaml.safe_load((CONFIGS / "train.yaml").read_bytes())["defaults"]
    groups = [
        {group: None} for entry in usual if isinstance(entry, dict) for group in entry if group in GROUPS
    ]
    of_hydra = [entry for entry in usual if isinstance(entry, dict) and not entry.keys() & GROUPS]
    store = ConfigStore.instance()
    store.store(f"{_NAME}_config", config)
    # The model comes last, because a data set or an experiment would choose another.
    model = {key: config["model"][key] for key in ("name", "weights")}
    defaults = ["base", "run_directories", f"{_NAME}_config", *groups, "_self_", *of_hydra]
    store.store(_NAME, {"defaults": defaults, "model": model})
    return _NAME


def using_weights(source: str, arguments: list[str], without: Iterable[str] = ()) -> tuple[list[str], str]:
    """The overrides and the config's name for a job that uses `source`, as `eval RUN_DIR` and `predict` do.

    A run or its checkpoint brings the run's config. Other weights bring only what they record.
    """
    line, path = CommandLine(arguments), Path(source).expanduser()
    if conflicts := {*line.keys, *line.flags} & {"model", "model.name", "model.weights", "--config-name"}:
        raise ConfigError(
            f"{source} gives the model and its weights, so {conflicts.pop()} would be ignored. Leave one out."
        )
    if RunDirectory.holding(path).record_file.exists():
        run, _ = RunDirectory.with_checkpoint(path)
        name = register_stored(run, line, scoring=True, without=without)
        return [f"model.weights={quoted(literal(str(path)))}", *arguments], name
    stored = (export_record(path) or {}).get("input") or {}
    given = {f"input.{key}={written(value)}" for key, value in stored.items() if "input" not in line.keys}
    return [f"model.weights={quoted(literal(source))}", *sorted(given), *arguments], "train"


def _keep_for_scoring(config: dict[str, Any], line: CommandLine) -> None:
    """Drop what only training needs, and what held only for the machine that trained."""
    for section in _ONLY_FOR_TRAINING:
        del config[section]
    trainer = config["trainer"]
    kept = [*_DECIDE_SCORES, *(["accelerator"] if trainer["accelerator"] == "cpu" else [])]
    config["trainer"] = {key: trainer[key] for key in kept if trainer[key] != 0}
    config["from_run"] = None
    config["model"] |= {"use_ema": False, "new_head": False}
    if line.keys & {"data.image_size", "model.img_size"}:  # either one means both
        config["model"].pop("img_size", None)
        config["data"]["image_size"] = None


def _if_set(reference: re.Match[str]) -> str:
    return reference[0].removeprefix("\\") if reference[1] in os.environ else reference[0]


def require_secrets(config: Mapping[str, Any]) -> None:
    """Raise if the config has a secret's stand-in. Those that it has are hidden from now on."""
    redacted(config)
    values = {key: value for key, value in flatten(config).items() if not os.path.exists(str(value))}
    if missing := {key: value for key, value in values.items() if STAND_IN.search(str(value))}:
        overrides = shlex.join(f"{key}={written(value)}" for key, value in missing.items())
        variables = " and ".join(dict.fromkeys(REFERENCE.findall(overrides)))
        steps = [f"export {variables}"] * bool(variables) + [f"add {overrides}"]
        raise ConfigError(
            f"Secrets are never stored, so {' and '.join(missing)} must be given again. To do so, "
            + " and ".join(steps)
            + f", with the secret in place of {REDACTED}" * (REDACTED in overrides)
        )


def with_attention_of_weights(config: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """The config with the backend that `model.weights` was trained with, unless the user has chosen one."""
    attention, weights = config.get("attention", {}), config.get("model", {}).get("weights")
    is_chosen = attention.get("name") != "sdpa" or _KEYS_THAT_CHOOSE & set(map(key_of, overrides))
    if is_chosen or config.get("from_run") or not weights:
        return config
    if (stored := _attention_of(Path(str(weights)).expanduser())) is None:
        return config
    _require_built_in(stored, str(weights))
    followed = {key: value for key, value in stored.items() if key not in _NOT_FOLLOWED}
    followed["name"] = "sdpa" if stored["name"] == "control" else stored["name"]
    typed = {key: value for key, value in attention.items() if value is not None and key != "name"}
    return config | {"attention": attention | followed | typed}


def _attention_of(weights: Path) -> dict[str, Any] | None:
    """The `attention` section that trained the weights: from their run's record, or else from the file."""
    run = RunDirectory.holding(weights)
    if exported := export_record(weights):
        return exported["attention"]
    if run.record_file.exists() and (record := run.read())["kind"] != "eval":
        return record["config"]["attention"]
    file = weights if weights.is_file() else run.checkpoint
    if not file.is_file():
        return None
    from vitmask.models.checkpoint import trained_attention

    return trained_attention(file)


def _require_built_in(attention: Mapping[str, Any], source: str) -> None:
    """Raise, with the overrides that choose it, if the backend runs code of the user's."""
    if not own_code(attention):
        return
    options = {
        key: value for key, value in attention.items() if key not in ("name", "fn") and value is not None
    }
    overrides = [shlex.quote(f"attention={attention.get('fn') or attention['name']}")]
    overrides += [for_shell(f"attention.{key}", value) for key, value in options.items()]
    raise WeightsError(
        f"{source} was trained with {backend_title(attention)}, and vitmask never runs code that a "
        "checkpoint names. To use another backend, choose it with attention=NAME. If you trust that code, "
        f"add {' '.join(overrides)}"
    )


def _code_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that name code, other than the targets of our own configs."""
    offered = {
        target
        for file in CONFIGS.glob("*/*.yaml")
        for target in re.findall(r"_target_: (\S+)", file.read_text())
    }
    named = {f"attention.{key}": code for key, code in addresses_in(config.get("attention", {})).items()}
    return named | {key: value for key, value in targets_in(config).items() if str(value) not in offered}


def _require_trust(run: RunDirectory, config: dict[str, Any], line: CommandLine) -> None:
    """Raise if the config names code that the command line does not."""
    if unnamed := {key: value for key, value in _code_in(config).items() if key not in line.keys}:
        if "logger._target_" in unnamed:  # typing that starts the section anew
            logger = flatten({"logger": config["logger"]})
            unnamed |= {key: value for key, value in logger.items() if value is not None}
        overrides = " ".join(for_shell(key, value) for key, value in unnamed.items())
        raise ConfigError(
            f"{run.path} was trained elsewhere, and names code to run. If you trust it, add {overrides}"
        )
