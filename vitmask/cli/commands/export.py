"""`vitmask export`"""

from pathlib import Path

from vitmask.errors import WeightsError
from vitmask.runs.directory import RunDirectory
from vitmask.settings import backend_title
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
    """timm will run SDPA, so the user's function must have been shown to compute the same."""
    attention = run.read()["config"]["attention"]
    if not attention["fn"]:
        return
    used = [site.get("float32_budget_used") for row in run.probes.read() for site in row["sites"].values()]
    if not used or None in used or max(used) > 1:
        raise WeightsError(
            "timm cannot express this model: it would run softmax attention, and the probes do not show "
            f"that {backend_title(attention)} computes the same. To use the weights, call "
            "vitmask.swap_attention on the model and load the checkpoint's `state_dict`."
        )
