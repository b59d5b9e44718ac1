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
    for _ in range(rounds):
        with scratch_folder() as folder:
            in_turn = vitmask(*_SWEEP, f"hydra.sweep.dir={folder / 'in_turn'}", checkout=peer)
            beside = vitmask(*_SWEEP, f"hydra.sweep.dir={folder / 'beside'}", "sweep.parallel=auto")
        ratios.append(in_turn / beside)
        print(f"12 runs: {in_turn:.0f} s in turn, {beside:.0f} s side by side, {ratios[-1]:.2f}x")
    return {"sweep": median(ratios)}
