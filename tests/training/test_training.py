import math

import pytest
import timm.optim
import torch
import torch.nn.functional as F

from tests import datasets
from tests.commands import assert_same_run, checkpoint, custom, losses, record, rows, train
from vitmask.cli.main import main
from vitmask.data.batches import Order, derive_seed
from vitmask.data.factory import open_sample
from vitmask.models.build import build_model
from vitmask.settings import ModelSettings

BACKENDS = ["sdpa", "reference", "masked_safe"]
SABOTEUR = [*custom("tests/training/saboteurs.py", "at_step"), "probes.enabled=false"]


@pytest.mark.parametrize(
    ("overrides", "top1"),
    [
        pytest.param(["attention=reference"], 75, marks=pytest.mark.slow),
        pytest.param(["attention=sdpa"], 75, marks=pytest.mark.slow),
        pytest.param(["attention=masked_safe"], 75, marks=pytest.mark.slow),
        pytest.param(
            ["attention=masked_safe", "input=native", "input.mask_queries=true"], 70, marks=pytest.mark.slow
        ),
    ],
)
def test_the_default_run_learns(overrides, top1, tmp_path, capfd):
    assert main(["train", *overrides, "logger=none", f"hydra.run.dir={tmp_path}"]) == 0
    final, printed = rows(tmp_path, "val/top1")[-1], capfd.readouterr()
    assert final["val/top5"] >= final["val/top1"] >= top1
    assert (final["step"], final["val/count"]) == (300, 10_000)
    assert [row["step"] for row in rows(tmp_path, "train/loss")] == list(range(1, 301))
    assert all(
        text in printed.out
        for text in ("data=imagenet data.root=", f"{final['val/top1']:.2f}%", str(tmp_path))
    )
    assert not printed.err


def test_one_layer_learns_in_a_third_of_the_default_run(tmp_path):
    assert (
        main(["train", "trainer.max_epochs=2", "model.depth=1", "logger=none", f"hydra.run.dir={tmp_path}"])
        == 0
    )
    assert record(tmp_path)["result"]["val/top1"] >= 60


def test_it_trains_as_a_bare_torch_loop_does(tmp_path):
    run = train(tmp_path, "trainer.max_steps=6", "optim.warmup_steps=2", "optim.clip_norm=0.5")
    torch.manual_seed(derive_seed(0, "weights"))
    model, split = build_model(ModelSettings.parse({"depth": 2}), 10), open_sample().train
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.05)
    for step, row in enumerate(rows(run, "train/loss")):
        indices = Order(6000, 12, 0).at(step)
        images = torch.from_numpy(split.images[indices])[:, None].expand(-1, 3, -1, -1) / 127.5 - 1
        loss = F.cross_entropy(
            model(images), torch.from_numpy(split.labels[indices]).long(), label_smoothing=0.1
        )
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        lr = 2e-3 * ((step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 4)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        assert [row[f"train/{key}"] for key in ("loss", "grad_norm", "lr")] == pytest.approx(
            [loss.item(), norm.item(), lr], rel=1e-4
        )


@pytest.mark.parametrize("shape", [pytest.param("fixed", marks=pytest.mark.slow), "native"])
def test_backends_agree_for_twenty_steps_and_share_checkpoints(shape, tmp_path):
    runs = [
        train(
            tmp_path / name,
            f"attention={name}",
            f"input={shape}",
            "trainer.max_steps=20",
            "model.embed_dim=16",
        )
        for name in [*BACKENDS, "control"]
    ]
    for run in runs[1:]:
        assert losses(run) == pytest.approx(losses(runs[0]), abs=1e-4)
        assert list(checkpoint(run)["state_dict"]) == list(checkpoint(runs[0])["state_dict"])
    assert losses(runs[3]) != losses(runs[0])
    stock, *others, control = (record(run)["start"] for run in runs)
    assert control == stock
    for start in others:
        assert start == stock | {"output": pytest.approx(stock["output"], abs=1e-6)}
    attention = [record(run)["attention"] for run in runs]
    assert [found["kernel"] for found in attention[:2]] == ["flash_cpu", "python"]
    assert all(found["sites"] == ["blocks.0.attn", "blocks.1.attn"] for found in attention)


def test_bits_depend_on_the_seed_and_not_on_probes_workers_or_when_results_are_read(tmp_path):
    noisy = [
        "model.attn_drop_rate=0.1",
        "model.drop_path_rate=0.2",
        "augment=standard",
        "attention=masked_safe",
    ]
    first = train(tmp_path / "first", *noisy, "probes.every_n_steps=1")
    other = [
        "probes.enabled=false",
        "data.workers=2",
        "trainer.log_every_n_steps=3",
        "model.grad_checkpointing=true",
    ]
    assert_same_run(train(tmp_path / "second", *noisy, *other), first)
    assert [row["step"] for row in rows(first, file="probes.jsonl")] == [0, 1, 2, 3, 4]
    third = train(tmp_path / "third", *noisy, "seed=1")
    assert losses(third) != losses(first)
    assert record(third)["start"]["fingerprint"] != record(first)["start"]["fingerprint"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("auto"), "attention=masked_safe")


@pytest.mark.parametrize(
    ("precision", "error"),
    [pytest.param("32", 1e-7, marks=pytest.mark.slow), ("bf16-mixed", 2e-3), ("16-mixed", 2.5e-4)],
)
def test_the_precision_asked_for_is_the_one_that_runs(precision, error, plain, tmp_path):
    run = train(tmp_path / "run", "attention=masked_safe", f"trainer.precision={precision}")
    assert (record(plain)["precision"], record(run)["precision"]) == ("32", precision)
    for key in ("train/loss", "train/grad_norm"):  # the norm is that of the unscaled gradient
        gaps = [abs(a[key] / b[key] - 1) for a, b in zip(rows(run, key), rows(plain, key), strict=True)]
        assert max(gaps) == 0 if precision == "32" else error / 100 < max(gaps) < error * 10
    probed = rows(run, file="probes.jsonl")[-1]["sites"]["blocks.0.attn"]
    assert error / 3 < probed["output_error"] < error * 3


def test_steps_that_loss_scaling_skips_are_not_failures(tmp_path):
    run = train(
        tmp_path,
        "trainer.precision=16-mixed",
        "trainer.max_steps=12",
        "data.batch_size=1",
        *datasets.on(datasets.folders(tmp_path / "data")),
    )
    found = rows(run, "train/loss")
    assert found[0]["train/grad_norm"] is None
    assert found[1]["train/loss_scale"] == found[0]["train/loss_scale"] / 2
    assert any(row["train/grad_norm"] for row in found)
    assert record(run)["status"] == "finished"


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.slow) for name in BACKENDS[:2]), "masked_safe"]
)
def test_compiled_runs_have_no_graph_break_and_keep_their_keys(name, tmp_path):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = train(tmp_path / "compiled", f"attention={name}", "trainer.compile=aot_eager", "model.depth=1")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # the model, and the probes' attention
    assert not torch._dynamo.utils.counters["graph_break"]
    eager = train(tmp_path / "eager", f"attention={name}", "model.depth=1")
    assert losses(compiled) == pytest.approx(losses(eager), abs=1e-5)
    assert list(checkpoint(compiled)["state_dict"]) == list(checkpoint(eager)["state_dict"])
    assert len(rows(compiled, file="probes.jsonl")) == 2


def test_fully_masked_rows_stop_reference_and_not_masked_safe(tmp_path, capfd):
    masked = ["input=native", "input.mask_queries=true"]
    safe = train(tmp_path / "safe", *masked, "attention=masked_safe")
    assert losses(safe) == pytest.approx(losses(train(tmp_path / "keys", "input=native")), abs=1e-5)
    run = train(tmp_path / "run", *masked, "attention=reference", expect=1)
    message = capfd.readouterr().err
    assert all(text in message for text in ("blocks.0.attn", "fully masked rows", "attention=masked_safe"))
    assert "Traceback" not in message
    remedy = "use attention=masked_safe, which gives zeros there, or vitmask.masked_softmax in your code"
    assert record(run)["status"] == "failed"
    assert record(run)["non_finite"] == {"step": 1, "layer": "blocks.0.attn", "remedy": remedy}


@pytest.mark.parametrize(
    ("overrides", "where"),
    [
        (
            ["attention.action=nan", "trainer.log_every_n_steps=20"],
            "loss is not finite at step 6. It first arose in the forward pass of blocks.0.attn",
        ),
        (
            ["attention.action=nan", "trainer.devices=2", "attention.rank=1"],
            "forward pass of blocks.0.attn, on rank 1",
        ),
        (
            ["attention.action=nan_backward", "optim.name=sgd"],
            "gradient is not finite at step 6. It first arose in the backward pass of blocks.1.attn",
        ),
    ],
)
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(overrides, where, tmp_path, capfd):
    run = train(
        tmp_path,
        *SABOTEUR,
        "attention.step=6",
        "trainer.max_steps=12",
        "checkpoint.every_n_steps=4",
        *overrides,
        expect=1,
    )
    assert capfd.readouterr().err.count(where) == 1
    assert record(run)["status"] == "failed"
    assert rows(run)[-1]["step"] == 6
    assert checkpoint(run)["step"] == 4
    assert all(tensor.isfinite().all() for tensor in checkpoint(run)["state_dict"].values())


@pytest.mark.parametrize("override", ["optim.name=adamw", "optim.name=lamb", "trainer.precision=16-mixed"])
def test_the_weights_stand_still_until_a_nan_is_read(override, tmp_path, capfd):
    saboteur = custom("tests/training/saboteurs.py", "on_one_input")
    as_on_a_gpu = ["trainer.log_every_n_steps=20", "trainer.max_steps=6"]
    train(tmp_path, *saboteur, *as_on_a_gpu, "model.depth=1", "probes.enabled=false", override, expect=1)
    assert "step 3. It first arose in the forward pass of blocks.0.attn" in capfd.readouterr().err


def test_divergence_is_called_so(tmp_path, capfd):
    train(tmp_path, "optim.lr=1e30", "trainer.max_steps=1", "optim.warmup_steps=0", expect=1)
    assert "validation loss is not finite at step 1. It first arose in" in capfd.readouterr().err
    remedy = "lower optim.lr, lengthen the warm-up, or set optim.clip_norm"
    assert record(tmp_path)["non_finite"]["remedy"] == remedy


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_idle_parameters_get_one_warning(devices, tmp_path, capfd):
    train(
        tmp_path,
        *custom("tests/training/saboteurs.py", "ignores_everything"),
        "trainer.max_steps=12",
        "optim.warmup_steps=12",
        f"trainer.devices={devices}",
    )
    missing, zero = capfd.readouterr().err.splitlines()
    assert "no gradient to blocks.0.norm1.weight" in missing
    assert "a zero gradient to blocks.0.attn.proj.weight" in zero


def test_unreadable_training_images_are_replaced_alike_and_named(tmp_path, capfd):
    root = datasets.folders(tmp_path / "data")
    files = sorted(root.glob("train/*/*"))
    files[0].write_bytes(b"")
    first = train(tmp_path / "first", *datasets.on(root))
    assert capfd.readouterr().err.count(files[0].name) == 1
    assert record(first)["unreadable"] == {str(files[0].relative_to(root)): "the file is empty"}
    second = train(tmp_path / "second", *datasets.on(root), "trainer.devices=2", "data.workers=1")
    assert losses(second) == pytest.approx(losses(first), abs=1e-5)
    assert record(second)["unreadable"] == record(first)["unreadable"]

    for broken, message in ((files[:4], "data.max_unreadable=0.01"), (files, "No readable image")):
        for file in broken:
            file.write_bytes(b"")
        train(tmp_path / f"{len(broken)} broken", *datasets.on(root), expect=1)
        assert message in capfd.readouterr().err


def test_an_unreadable_validation_image_is_an_error_and_the_run_goes_on_once_it_is_mended(tmp_path, capfd):
    root = datasets.folders(tmp_path / "data")
    whole, file = train(tmp_path / "whole", *datasets.on(root)), next(root.glob("val/*/*"))
    content = file.read_bytes()
    file.write_bytes(content[:200])
    run = train(tmp_path / "run", *datasets.on(root), "data.workers=1", expect=1)
    assert f"validation image {file.relative_to(root)}" in capfd.readouterr().err
    file.write_bytes(content)
    assert_same_run(train(run, *datasets.on(root)), whole)


@pytest.fixture(scope="module")
def standing_still(tmp_path_factory):
    data = datasets.on(datasets.folders(tmp_path_factory.mktemp("data")))
    common = ["attention=reference", "model.depth=1", "probes.enabled=false", *data]
    return common, train(tmp_path_factory.mktemp("still"), *common, "optim.lr=0")


_OPTIMISERS = [name for name in timm.optim.list_optimizers() if not name.startswith(("bnb", "fused"))]
_USUAL = ["muon", "adahessian"]


@pytest.mark.parametrize(
    "name", [*_USUAL, *(pytest.param(n, marks=pytest.mark.slow) for n in _OPTIMISERS if n not in _USUAL)]
)
def test_timms_optimisers_by_name(name, standing_still, tmp_path):
    common, still = standing_still
    run = train(tmp_path / "run", *common, f"optim.name={name}", "optim.lr=0.01", "optim.warmup_steps=0")
    assert losses(run)[0] == losses(still)[0]
    assert losses(run)[-1] != losses(still)[-1]
    assert checkpoint(run)["optimizer"]["state"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
def test_a_gpu_trains_as_the_cpu_does(name, tmp_path):
    runs = [
        train(tmp_path / kind, f"attention={name}", f"trainer.accelerator={kind}", "trainer.precision=32")
        for kind in ("gpu", "cpu")
    ]
    assert record(runs[0])["devices"]["type"] == "cuda"
    assert losses(runs[0]) == pytest.approx(losses(runs[1]), abs=1e-4)
