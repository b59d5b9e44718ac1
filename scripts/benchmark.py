"""Measure vitmask beside its peers, in turns, on whatever device is there. Ratios above 1 favour vitmask."""

import argparse
import json
import pkgutil
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # it runs from a checkout that is not installed

# The function of each, which is imported only to be run, and its summary.
BENCHMARKS = {
    "attention": ("attention:attention", "masked_safe against fused SDPA; needs only torch"),
    "host": ("host:host", "what a call of the Triton kernel costs the host, against SDPA"),
    "handwritten": ("handwritten:handwritten", "Swin-T and vit-pytorch steps, swapped against stock"),
    "loader": ("data:loader", "images per second on one core, against timm's pipeline"),
    "index": ("data:index", "the index of a generated tree as large as ImageNet"),
    "train": ("training:train", "ViT-S/16 steps and whole runs, against bare timm loops"),
    "watch": ("training:watched_loop", "what watch adds to a plain loop"),
    "startup": ("answers:startup", "from the command to the first step, against another checkout"),
    "step": ("answers:step", "steps of small ViTs, against another checkout and a large matrix product"),
    "sweep": ("answers:sweep", "a sweep of 12 runs, against another checkout or its jobs in turn"),
    "scale": ("scale:scale", "time and memory at ten times the batch, length and run"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="benchmark", required=True)
    for name, (_, summary) in BENCHMARKS.items():
        add = commands.add_parser(name, help=summary, argument_default=argparse.SUPPRESS).add_argument
        add("--json", action="store_true", help="end with the ratios as one line of JSON")
        add("--rounds", type=int, help="turns that each contestant gets")
        if name in ("loader", "train"):
            add("--images", type=Path, metavar="DIR", help="a flat folder of JPEGs; default: generated")
        if name == "train":
            add(
                "--emulated-bf16", action="store_true", help="only the step, at batch 1, in a CPU's slow bf16"
            )
        if name == "handwritten":
            add("--dtype", choices=["float32", "bf16"], help="default: bf16 on a GPU, float32 on a CPU")
            add("--only", choices=["swin_t", "vit_224", "vit_448", "memory"], help="one part of it")
        if name == "attention":
            add("--small", action="store_true", help="only the 65 tokens of a small ViT, in float32")
        if name == "step":
            add("--attention", metavar="NAME", help="default: sdpa")
        if name in ("startup", "step", "sweep"):
            add("--peer", type=Path, metavar="DIR", help="the other checkout, such as that of a release")
    options = vars(parser.parse_args())
    (function, _), as_json = BENCHMARKS[options.pop("benchmark")], options.pop("json", False)
    ratios = pkgutil.resolve_name(f"benchmarks.{function}")(**options)
    if as_json:
        print(json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main()
