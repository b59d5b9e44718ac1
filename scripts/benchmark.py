"""Measure vitmask beside its peers, in turns, on whatever device is there. Ratios above 1 favour vitmask."""

import argparse
import importlib
import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # it runs from a checkout that is not installed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="work", required=True)
    summaries = {
        "attention": "masked_safe against fused SDPA; needs only torch",
        "loader": "images per second on one core, against timm's pipeline",
        "train": "ViT-S/16 steps and whole runs, against bare timm loops",
        "sweep": "the README's sweep side by side, against its jobs in turn",
        "watch": "what watch adds to a plain loop",
        "scale": "time and memory at ten times the batch, length and run",
        "index": "the index of a generated tree as large as ImageNet",
    }
    for work, summary in summaries.items():
        command = commands.add_parser(work, help=summary)
        command.add_argument("--json", action="store_true", help="end with the ratios as one line of JSON")
        command.add_argument("--rounds", type=int, help="turns that each contestant gets")
        if work in ("loader", "train"):
            command.add_argument(
                "--images", type=Path, metavar="DIR", help="a flat folder of JPEGs; default: generated"
            )
    commands.choices["train"].add_argument(
        "--emulated-bf16", action="store_true", help="only the step, at batch 1, for a CPU without bf16"
    )
    commands.choices["sweep"].add_argument(
        "--peer", type=Path, metavar="DIR", help="another checkout to beat"
    )
    options = vars(parser.parse_args())
    work, as_json = options.pop("work"), options.pop("json")
    ratios = importlib.import_module(f"benchmarks.{work}").run(
        **{k: v for k, v in options.items() if v is not None}
    )
    if as_json:
        print(json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main()
