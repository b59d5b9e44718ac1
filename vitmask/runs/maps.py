"""The files of `vitmask maps`: attention maps over their images, and the mean attention distance by layer."""

import io
import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from vitmask.runs.logs import strict
from vitmask.runs.results import write_results
from vitmask.terminal import printable

_STYLE: Any = {"text.parse_math": False, "font.size": 9}  # a $ in a file's name is a $


@dataclass(frozen=True)
class SiteMaps:
    """The attention of one layer's heads in one image."""

    weights: np.ndarray  # (heads, rows, columns): the query's weight on each patch
    query: tuple[int, int] | None  # its row and column; None for the class token
    distance: np.ndarray  # (heads,): the mean attention distance over all patches, in pixels
    entropy: np.ndarray  # (heads,), in nats


@dataclass(frozen=True)
class ImageMaps:
    """An image, and the attention in it of each layer that has weights to show."""

    name: str
    pixels: np.ndarray  # (H, W, 3), as the model saw it before normalising
    sites: dict[str, SiteMaps]


def write_maps(images: list[ImageMaps], backend: str, folder: Path) -> list[Path]:
    """Write a picture for each image, one of the distances, and maps.json. Returns the files."""
    images, files = [image for image in images if image.sites], {}
    means = {}
    for site in dict.fromkeys(site for image in images for site in image.sites):
        found = [
            (image.sites[site].distance, image.sites[site].entropy) for image in images if site in image.sites
        ]
        distance, entropy = np.mean(found, axis=0).tolist()
        means[site] = {"mean_distance_px": distance, "entropy": entropy}
    with (
        matplotlib.rc_context(_STYLE),
        warnings.catch_warnings(action="ignore"),
    ):  # of glyphs that a font lacks
        for number, image in enumerate(images, start=1):
            stem = re.sub(r"[^\w-]+", "_", Path(printable(image.name)).stem)[:80]
            files[f"{number}-{stem}.png"] = _as_png(_heads_over_image(image, backend))
        files["distance.png"] = _as_png(_distances(means, backend, len(images)))
    numbers = {"backend": backend, "images": [image.name for image in images], "sites": means}
    files["maps.json"] = json.dumps(strict(numbers), indent=1).encode() + b"\n"
    write_results(folder, files)
    return [folder / name for name in files]


def _heads_over_image(image: ImageMaps, backend: str) -> Figure:
    heads = max(len(site.weights) for site in image.sites.values())
    figure = Figure(
        figsize=(max(6.5, 1.35 * (heads + 1)), 0.9 + 1.5 * len(image.sites)), layout="constrained"
    )
    grid = figure.subplots(len(image.sites), heads + 1, squeeze=False)
    pixels = image.pixels / 255 if image.pixels.dtype == np.uint8 else _stretched(image.pixels)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for row, (name, site) in zip(grid, image.sites.items(), strict=True):
        _, rows, columns = site.weights.shape
        extent = (0, columns, rows, 0)
        row[0].imshow(pixels, extent=extent)
        row[0].set_ylabel(printable(name)[-24:], fontsize=8)
        for head, (axes, weights) in enumerate(zip(row[1:], site.weights, strict=False)):
            peak = float(np.abs(weights).max()) or 1.0
            # Red is a positive weight, and blue a negative one.
            colours = np.where(weights[..., None] >= 0, (1.0, 0.25, 0.0), (0.0, 0.5, 1.0))
            axes.imshow(0.15 + 0.6 * pixels.mean(-1), cmap="gray", vmin=0, vmax=1, extent=extent)
            axes.imshow(
                np.dstack([colours, 0.85 * np.abs(weights) / peak]), extent=extent, interpolation="nearest"
            )
            axes.set_title(f"head {head}: {site.distance[head]:.1f} px\npeak {peak:.2g}", fontsize=7)
        if site.query:
            for axes in row[: len(site.weights) + 1]:
                axes.plot(site.query[1] + 0.5, site.query[0] + 0.5, "+", color="#00e676", markersize=7)
    source = "the marked patch" if next(iter(image.sites.values())).query else "the class token"
    title = f"{backend} on {image.name}: the weights of {source}"
    legend = (
        "Red is positive and blue negative. Each head has its mean attention distance and largest weight."
    )
    figure.suptitle(printable(f"{title}\n{legend}"), fontsize=8)
    return figure


def _distances(means: dict[str, dict[str, list[float]]], backend: str, images: int) -> Figure:
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    by_site = [site["mean_distance_px"] for site in means.values()]
    for place, by_head in enumerate(by_site):
        axes.plot([place] * len(by_head), by_head, "o", color="#0072b2", alpha=0.6)
    axes.plot([np.mean(by_head) for by_head in by_site], color="#1b1f24")
    axes.set_xticks(range(len(means)), [printable(site)[-24:] for site in means], rotation=45, ha="right")
    axes.set(ylim=(0, 1.1 * max(map(max, by_site)) or 1), ylabel="pixels")
    axes.spines[["top", "right"]].set_visible(False)
    title = f"Mean attention distance of each head: {backend}, over {images} image(s)"
    axes.set_title(printable(title), loc="left", fontsize=10)
    return figure


def _stretched(floats: np.ndarray) -> np.ndarray:
    return (floats - floats.min()) / (np.ptp(floats) or 1)


def _as_png(figure: Figure) -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=130)
    return picture.getvalue()
