"""Reading the run directories of earlier releases. No other module knows what those lacked.

Two releases wrote format 1, with different keys, and one directory can hold probes of both. So here, and only
here, a key that is missing tells which release it was.
"""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from vitmask.runs.logs import Row
from vitmask.settings.attention import backend_title, members_of
from vitmask.settings.keys import DEFAULTS
from vitmask.targets import short_name

FORMAT = 2

_RESERVED_OPTIONS = ("sites", "variant", "reference")
_DTYPES = {"32": "float32", "bf16-mixed": "bfloat16", "16-mixed": "float16"}
_FAULT_KINDS = {
    "the backward pass is wrong": "wrong_backward",
    "a path is detached": "detached",
    "wrong axis": "softmax_axis",
}


def upgrade(record: dict[str, Any], probes: Iterable[Row] = ()) -> tuple[dict[str, Any], list[Row]]:
    """The content of run.json and rows of its probes.jsonl, as today's format has them."""
    if record["format"] == FORMAT:
        return record, list(probes)
    dtype = _DTYPES.get(record.get("precision", ""))
    rows = [
        row | {"sites": {name: _site(site, dtype) for name, site in row["sites"].items()}} for row in probes
    ]
    return _record(deepcopy(record)), rows


def with_defaults(values: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts, with the keys that they lack taken from `defaults`."""
    filled = dict(values)
    for key, default in defaults.items():
        if key not in values:
            filled[key] = deepcopy(default)
        elif isinstance(default, dict) and isinstance(values[key], dict):
            filled[key] = with_defaults(values[key], default)
    return filled


def align_fingerprints(records: list[dict[str, Any]]) -> None:
    """Give a run that fingerprinted a sample of its data the full fingerprint of one with that sample."""
    found = [
        (data["fingerprint"], split, data.get("sampled_fingerprint", data["fingerprint"])[split])
        for data in (record["data"] for record in records)
        for split in data["fingerprint"]
    ]
    full = {(split, sampled): own[split] for own, split, sampled in found if own[split] != sampled}
    for own, split, sampled in found:
        own[split] = full.get((split, sampled), sampled) if own[split] == sampled else own[split]


def upgrade_attention(section: dict[str, Any]) -> dict[str, Any]:
    """An `attention` section of format 1, of a run or of a checkpoint. `differential` kept every head."""
    fn = section.get("fn") or ""
    is_ours = section.get("name") == "differential" or (
        fn.startswith("vitmask.") and short_name(fn) == "Differential"
    )
    return section | {"halve_heads": False} if is_ours else section


def upgrade_model(section: dict[str, Any]) -> dict[str, Any]:
    """Model settings of format 1, in which `freeze` was an argument of the user's own model."""
    return {"own_freeze" if key == "freeze" else key: value for key, value in section.items()}


def _record(record: dict[str, Any]) -> dict[str, Any]:
    config, attention = record["config"], record.setdefault("attention", {})

    # A function whose signature named one of these keys got its value. Today that would mean something else.
    given = attention.pop("options", () if "sweep" in config else _RESERVED_OPTIONS)
    options = config["attention"]
    captured = [key for key in _RESERVED_OPTIONS if key in given and options.get(key) is not None]
    options |= {f"own_{key}": options.pop(key) for key in captured}
    attention["renamed_options"] = [f"attention.{key}" for key in captured]
    if not (is_watched := record.get("kind") == "watch"):
        attention["renamed_options"] += ["model.freeze"] * (config.get("model", {}).get("freeze") is not None)
        for holder in (config, record):
            holder |= {"model": upgrade_model(holder["model"])} if "model" in holder else {}

    if (upgraded := upgrade_attention(options)) != options:
        config["attention"], record["backend"] = upgraded, backend_title(upgraded)
        record.get("command", []).append("attention.halve_heads=false")

    if not is_watched and config.get("data", {}).get("name") == "sample":
        config["data"]["sample_val_images"] = 1000  # all that it had
    elif not is_watched and "data" in config:
        config["data"]["legacy_reading"] = True
    if "as there is no val" in record.get("data", {}).get("layout", ""):
        record["data"]["unnamed_test"] = True
    if "gated" in members_of(options) and config.get("optim", {}).get("weight_decay"):
        record["backend_version"] = "0.2"  # its matrix took no weight decay

    # A key that a release lacked had the value that is its default. A watched loop has keys of its own.
    record["config"] = with_defaults(config, {"attention": DEFAULTS["attention"]} if is_watched else DEFAULTS)

    attention.setdefault("fingerprint", attention.get("source"))  # the first release hashed the whole file
    if record["status"] == "finished":
        record.setdefault("last_step", record.get("steps"))
    if record.get("non_finite"):
        advice = record["error"].strip().rstrip(".").rpartition(". ")[2].rpartition(": ")[2]
        record["non_finite"]["remedy"] = advice[:1].lower() + advice[1:]
    return record | {"format": FORMAT}


def _site(site: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    fault = site.get("fault")
    kind = fault and next((kind for words, kind in _FAULT_KINDS.items() if words in fault), "dropout")
    site = site | {"fault": fault, "fault_kind": kind, "scale": site.get("scale")}
    if "dtype" in site:
        return site
    # The first release took any excess error in float32 for another formula, and any other for rounding.
    site |= {"kernel": None, "dtype": dtype, "tokens": None, "dropout_p": 0.0, "upstream": "random"}
    for prefix in ("", "float32_"):
        if f"{prefix}budget_used" in site:
            is_off = (site[f"{prefix}budget_used"] or 0) > 1
            site[f"{prefix}output_is_off"] = is_off and site[f"{prefix}worst"] == "output"
            if is_off:
                site[f"{prefix}is_rounding"] = not prefix and dtype != "float32"
    return site | {"gradient_bias": None}
