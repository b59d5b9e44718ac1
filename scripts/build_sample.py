"""Build the bundled sample from Fashion-MNIST's IDX files (Debian: dataset-fashion-mnist)."""

import argparse
import gzip
from pathlib import Path

import numpy as np

from vitmask.data.factory import SAMPLE_FILE

# The file prefix, and how many images of each class come first. Stored runs validate on just those 1,000.
SPLITS = {"train": ("train", 600), "val": ("t10k", 100)}


def read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=SAMPLE_FILE)
    args = parser.parse_args()

    arrays = {}
    for split, (prefix, per_class) in SPLITS.items():
        images = read_idx(args.folder / f"{prefix}-images-idx3-ubyte.gz")
        labels = read_idx(args.folder / f"{prefix}-labels-idx1-ubyte.gz")
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
        if split == "val":
            chosen = np.concatenate([chosen, np.setdiff1d(np.arange(len(labels)), chosen)])
        arrays[f"{split}_images"], arrays[f"{split}_labels"] = images[chosen], labels[chosen]
    np.savez_compressed(args.out, allow_pickle=False, **arrays)
    print(f"Wrote {args.out} ({args.out.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
