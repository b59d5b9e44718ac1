"""One tiny generated data set, in each form that ImageNet comes in."""

import io
import json
import struct
import tarfile
import zlib

import numpy as np
from PIL import Image

from vitmask.data.factory import open_dataset
from vitmask.settings import DataSettings

WNIDS = ["n01440764", "n02102040", "n03888257"]  # ImageNet's classes 0, 217 and 701
DESCRIPTIONS = ["tench, Tinca tinca", "English springer", "parachute"]
DEVKIT_IDS = {"n02102040": 1, "n03888257": 2, "n01440764": 3}


def picture(seed, size=(40, 30), label=0):
    coarse = np.random.default_rng(seed).integers(0, 120, (4, 4, 3), dtype=np.uint8)
    coarse[..., label % 3] += 120
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def png16(values):
    """A PNG of (H, W, C) 16-bit values, which Pillow cannot write."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    sealed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(sealed)


def tiff16(values, order="<", deflate=False):
    """The same as an RGB TIFF."""
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 110}
    tags |= {277: 3, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + data


def images(split):
    """Each image's name, content and label. Validation has nothing of class 1."""
    labels = [0, 1, 2] * 8 if split == "train" else [2, 0, 0, 2, 0]
    for number, label in enumerate(labels, start=1):
        name = f"{WNIDS[label]}_{number}" if split == "train" else f"ILSVRC2012_val_{number:08d}"
        size = (20 + 7 * (number % 5), 48 - 9 * (number % 4))
        yield f"{name}.JPEG", encoded(picture([number, len(split)], size, label)), label


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def tar_of(members, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def folders(root, classes=WNIDS):
    for split in ("train", "val"):
        for name, content, label in images(split):
            write(root / split / classes[label] / name, content)
    return root


def solution_rows():
    return [("ImageId", "PredictionString")] + [
        (name[:-5], f"{WNIDS[label]} 1 2 3 4 ") for name, _, label in images("val")
    ]


def kaggle(root):
    base = root / "ILSVRC" / "Data" / "CLS-LOC"
    for name, content, label in images("train"):
        write(base / "train" / WNIDS[label] / name, content)
    for name, content, _ in images("val"):
        write(base / "val" / name, content)
    (root / "LOC_val_solution.csv").write_text("".join(f"{a},{b}\n" for a, b in solution_rows()))
    return root


def class_tars():
    for label in (2, 0, 1):
        yield (
            f"{WNIDS[label]}.tar",
            tar_of((name, data) for name, data, own in images("train") if own == label),
        )


def official(root):
    from scipy.io import savemat

    write(root / "ILSVRC2012_img_train.tar", tar_of(class_tars()))
    write(
        root / "ILSVRC2012_img_val.tar",
        tar_of((name, data) for name, data, _ in reversed(list(images("val")))),
    )
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    synsets = [(id, wnid, "", "", 0) for wnid, id in DEVKIT_IDS.items()] + [(4, "n00001740", "", "", 3)]
    savemat(meta := io.BytesIO(), {"synsets": np.array(synsets, fields)[:, None]})
    truth = "".join(f"{DEVKIT_IDS[WNIDS[label]]}\n" for _, _, label in images("val")).encode()
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth}
    members = [(f"ILSVRC2012_devkit_t12/data/{name}", content) for name, content in files.items()]
    write(root / "ILSVRC2012_devkit_t12.tar.gz", tar_of(members, "w:gz"))
    return root


def half_extracted(root):
    (official(root) / "ILSVRC2012_img_train.tar").unlink()
    for name, content in class_tars():
        write(root / "train" / name, content)
    return root


def shards(root):
    import webdataset

    root.mkdir(exist_ok=True)
    for split, title in (("train", "train"), ("val", "validation")):
        with webdataset.ShardWriter(f"{root}/imagenet1k-{title}-%04d.tar", maxcount=10, verbose=0) as sink:
            for name, content, label in images(split):
                sink.write({"__key__": name[:-5], "jpg": content, "cls": label, "json": {"label": label}})
    return root


def parquet(root, names=DESCRIPTIONS):
    import pyarrow
    import pyarrow.parquet

    (root / "data").mkdir(parents=True)
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    for split, title in (("train", "train"), ("val", "validation"), ("val", "test")):
        rows = [
            {"image": {"bytes": data, "path": name}, "label": -1 if title == "test" else label}
            for name, data, label in images(split)
        ]
        table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata)
        pyarrow.parquet.write_table(table, root / "data" / f"{title}-00000-of-00001.parquet")
    return root


def tiny_imagenet(root):
    for name, content, label in images("train"):
        write(root / "train" / WNIDS[label] / "images" / name, content)
        write(root / "train" / WNIDS[label] / f"{WNIDS[label]}_boxes.txt", b"")
    for name, content, _ in images("val"):
        write(root / "val" / "images" / name, content)
        write(root / "test" / "images" / name, content)
    rows = (f"{name}\t{WNIDS[label]}\t0\t32\t44\t62\n" for name, _, label in images("val"))
    (root / "val" / "val_annotations.txt").write_text("".join(rows))
    return root


IN_PLACE = [folders, kaggle, official, half_extracted, shards, tiny_imagenet]


def on(root):
    """The overrides that train the small model on a folder."""
    return ["data=imagenet", f"data.root={root}", "model=vit_micro"]


def opened(root, need_train=True, **data):
    return open_dataset(
        DataSettings.parse({"name": "folder", "root": str(root), **data}), need_train=need_train
    )


def labelled(split):
    return sorted((split.content(index), int(label)) for index, label in enumerate(split.labels))


def expected(split):
    return sorted((content, label) for _, content, label in images(split))
