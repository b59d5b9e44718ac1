"""`vitmask export`"""

from pathlib import Path

from vitmask.errors import WeightsError
from vitmask.runs.directory import RunDirectory
from vitmask.settings import backend_title
from vitmask.settings.attention import SOFTMAX_BACKENDS
from vitmask.terminal import say, warn


def run(run_dir: Path, target: Path, ema: bool) -> int:
    directory, checkpoint = RunDirectory.with_checkpoint(run_dir.expanduser())
    _require_softmax_attention(directory)

    from vitmask.models.export import export
    from vitmask.models.weights import read_weights

    export(weights := read_weights(str(checkpoint), use_ema=ema), target := target.expanduser())
    if weights.preprocessing.get("prepared"):
        warn("Your Dataset normalised the images by itself, so config.json cannot say how.")
    say(f"Exported {checkpoint}. timm gives the same logits from it:")
    say(f"  timm.create_model({f'local-dir:{target}'!r}, pretrained=True)")
    return 0


def _require_softmax_attention(run: RunDirectory) -> None:
    """timm will run SDPA, so any other backend must have been shown to compute the same."""
    attention = run.read()["config"]["attention"]
    if attention["name"] in SOFTMAX_BACKENDS:
        return
    sites = [site for row in run.probes.read() for site in row["sites"].values()]
    if not sites or any("judged_against" in s or (s.get("float32_budget_used") or 2) > 1 for s in sites):
        raise WeightsError(
            "timm cannot express this model: it would run softmax attention, and the probes do not show that "
            f"{backend_title(attention)} computes the same. To use the weights, call vitmask.swap_attention "
            "on the model and load the checkpoint's `state_dict`."
        )
