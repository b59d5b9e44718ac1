"""The time to an answer: the README's sweep, from the command to its report."""

from pathlib import Path
from statistics import median

from benchmarks.measuring import describe_machine, scratch_folder
from benchmarks.runs import CHECKOUT, vitmask

_SWEEP = ["train", "-m", "attention=sdpa,reference,masked_safe,control", "seed=0,1,2"]


def run(rounds: int = 1, peer: Path = CHECKOUT) -> dict[str, float]:
    """`peer` is the checkout that runs the jobs in turn, such as one of an earlier release."""
    print(describe_machine())
    ratios = []
    for number in range(rounds):
        if number % 2:  # a shared machine's speed drifts over minutes
            beside, in_turn = _seconds(CHECKOUT, "sweep.parallel=auto"), _seconds(peer)
        else:
            in_turn, beside = _seconds(peer), _seconds(CHECKOUT, "sweep.parallel=auto")
        ratios.append(in_turn / beside)
        print(f"12 runs: {in_turn:.0f} s in turn, {beside:.0f} s side by side, {ratios[-1]:.2f}x")
    return {"sweep": median(ratios)}


def _seconds(checkout: Path, *options: str) -> float:
    with scratch_folder() as folder:
        return vitmask(*_SWEEP, *options, f"hydra.sweep.dir={folder / 'sweep'}", checkout=checkout)
