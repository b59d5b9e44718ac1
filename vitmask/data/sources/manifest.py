"""A pack's manifest, which lists its classes and shards so that a reader can tell that all are there."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypedDict

from vitmask.atomic import atomic_write
from vitmask.errors import DataError

FORMAT = 1
MANIFEST = "vitmask-pack.json"
INCOMPLETE = "INCOMPLETE"  # there from before the first shard until after the manifest


class Contents(TypedDict):
    """What one shard holds."""

    images: int
    listing: str  # a digest of each image's name, size and label


def contents_of(images: list[tuple[str, int, int]]) -> Contents:
    return {"images": len(images), "listing": hashlib.sha256(json.dumps(images).encode()).hexdigest()[:16]}


def write_manifest(
    folder: Path, classes: list[str], shards: dict[Path, Contents], short_side: int | None
) -> None:
    sizes = {shard.name: shard.stat().st_size for shard in shards}
    manifest = {"format": FORMAT, "classes": classes, "short_side": short_side, "shards": sizes}
    manifest["contents"] = {shard.name: contents for shard, contents in shards.items()}
    with atomic_write(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=1).encode())


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if the folder was not made by `vitmask pack`."""
    if (folder / INCOMPLETE).exists():
        raise DataError(f"{folder} is an incomplete pack: `vitmask pack` did not finish. Run it again.")
    if not (folder / MANIFEST).exists():
        return None
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := int(manifest["format"])) <= FORMAT:
            manifest |= {"classes": list(manifest["classes"]), "shards": dict(manifest["shards"])}
            manifest["contents"] = dict(manifest.get("contents", {}))  # packs of vitmask 0.1 do not say
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{folder / MANIFEST} is damaged. Copy it again, or pack again.") from None
    if version > FORMAT:
        raise DataError(
            f"{folder} has pack format {version}, and this vitmask reads {FORMAT}. Upgrade vitmask."
        )
    return manifest


def require_shards(folder: Path, manifest: dict[str, Any], split: str) -> list[Path]:
    sizes = {folder / name: size for name, size in manifest["shards"].items() if name.startswith(split)}
    for shard, size in sizes.items():
        if not shard.is_file() or shard.stat().st_size != size:
            raise DataError(
                f"The shard {shard} is missing or has changed size. Copy it again, or pack again."
            )
    return list(sizes)
