import copy
import functools
import json
import multiprocessing
import subprocess
import sys

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.commands import record, rows
from tests.numerics import coarse, faulty
from tests.recording.loops import Net, as_rank, batch, fit
from vitmask import swap_attention, watch
from vitmask.attention import masked_safe, reference
from vitmask.comparison.report import as_json, write_report
from vitmask.comparison.verdicts import compare
from vitmask.errors import ConfigError, NonFiniteError, RunError
from vitmask.recording.recorder import Recorder
from vitmask.training import ViTClassifier, Watch


def answers(folder):
    return as_json(compare([folder]))["backends"]


def probes(directory):
    return {row["step"]: row["sites"] for row in rows(directory, file="probes.jsonl")}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_it_probes_a_stock_model_and_changes_no_bit(autocast, tmp_path):
    expected, model = fit(Net(), autocast=autocast, steps=range(1, 53)), Net()
    assert_same(fit(model, watch(model, tmp_path), range(1, 53), autocast), expected)
    assert list(probes(tmp_path)) == [1, 50, 52]
    site = probes(tmp_path)[50]["block.attn"]
    assert (site["upstream"], site["dtype"]) == ("real", "bfloat16" if autocast else "float32")
    assert site["kernel"] == "math"  # torch's choice with dropout; without, it would be flash_cpu
    assert [row["step"] for row in rows(tmp_path, "train/loss")] == list(range(1, 53))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert answers(tmp_path)[tmp_path.name]["images_per_second"] > 0


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("watched", ["inner", pytest.param("outer", marks=pytest.mark.slow)])
def test_under_the_compiler(backend, watched, tmp_path):
    def trained(directory):
        torch.compiler.reset()
        model = Net()
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        run = directory and watch(model if watched == "inner" else compiled, directory, probe_every=2)
        return fit(model, run, call=compiled)

    assert_same(trained(tmp_path), trained(None))
    assert [sites["block.attn"]["upstream"] for sites in probes(tmp_path).values()] == ["real"] * 3
    assert "compiled" in compare([tmp_path]).notes[0]


def test_under_ddp_a_nan_on_another_rank_is_traced(tmp_path):
    ranks = [multiprocessing.get_context("fork").Process(target=as_rank, args=(n, tmp_path)) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    assert list(probes(tmp_path / "good")) == [1, 2, 3]
    assert "needs other ranks" in record(tmp_path / "sharded")["probe_error"]
    assert record(tmp_path / "bad")["non_finite"] == {
        "step": 2,
        "layer": "embed",
        "remedy": "check the data and its preprocessing",
    }
    assert "embed, on rank 1" in json.loads((tmp_path / "error0.json").read_text())


def test_the_answers_for_a_loop_of_ones_own(tmp_path):
    def swapped(function, **options):
        return swap_attention(Net(dropout=0.0), functools.partial(function, **options))

    def with_dropout(fault):
        return swap_attention(
            Net(), lambda *qkv, dropout_p: coarse.wrong_with_dropout(*qkv, dropout_p, fault)
        )

    models = {
        "stock": (Net(), "baseline"),
        "safe": (swap_attention(Net(), masked_safe), "luck"),
        "no scale": (swapped(faulty.attention, fault="no_scale"), "bug"),
        "TF32": (swapped(coarse.in_tf32), "precision"),
        "cast": (swapped(coarse.cast_to_half), "precision"),
        "cast, 1% off": (swapped(coarse.cast_to_half, dtype="float16", factor=1.01), "bug"),
        "wrong with dropout": (with_dropout("scale"), "bug"),
        "not rescaled": (with_dropout("not rescaled"), "bug"),
        "batch_first": (Net(batch_first=False), "bug"),
        "other weights": (Net(seed=1), "unknown"),
    }
    for number, (name, (model, _)) in enumerate(models.items()):
        fit(model, watch(model, tmp_path / str(number), name=name), range(1, 3))
    found = answers(tmp_path)
    assert {name: entry["answer"] for name, entry in found.items()} == {n: a for n, (_, a) in models.items()}
    assert "diff_models" in found["batch_first"]["summary"]
    assert "The scale is missing" in found["no scale"]["summary"]


def test_what_differs_around_the_attention_is_not_called_rounding(tmp_path):
    for name, options in {
        "stock": {},
        "batch_first": {"batch_first": False},
        "longer": {},
        "dropout": {"dropout": 0.9},
    }.items():
        model = Net(**options)
        nn.init.zeros_(model.head.weight), nn.init.zeros_(model.head.bias)
        fit(model, watch(model, tmp_path / f"{name}-0"), range(1, 9 if name == "longer" else 6))
    found = answers(tmp_path)
    assert found["batch_first"]["answer"] == "bug"  # although the head starts at zero
    assert "ended at step 8" in found["longer"]["summary"]
    assert "first losses" in found["dropout"]["summary"]


def test_a_lost_gradient_is_precision_for_the_baseline_too(tmp_path):
    for name, backend in {"sdpa": None, "masked_safe": masked_safe}.items():
        model = Net(offset=8.0, dropout=0.0)
        model = swap_attention(model, backend) if backend else model
        fit(model, watch(model, tmp_path / name, name=name), range(1, 3), torch.bfloat16)
    found = answers(tmp_path)
    assert (found["sdpa"]["answer"], found["masked_safe"]["answer"]) == ("precision", "luck")
    assert "Use masked_safe" in found["sdpa"]["summary"]
    assert found["sdpa"]["gradient_error"] > 0.2 > 0.05 > found["masked_safe"]["gradient_error"]
    assert 0 < found["sdpa"]["gradient_bias"] <= 1
    assert "The baseline loses precision" in found["masked_safe"]["summary"]

    # A small error of the output, beyond its budget, must not take the lost gradient's place in the sentence.
    first = rows(tmp_path / "sdpa", file="probes.jsonl")[0]
    first["sites"]["block.attn"] |= {"budget_used": 5.0, "output_is_off": True, "is_rounding": True}
    with (tmp_path / "sdpa" / "probes.jsonl").open("a") as file:
        print(json.dumps(first | {"step": 3}), file=file)
    again = answers(tmp_path)["sdpa"]
    assert (again["decided_by"]["budget_used"], again["summary"]) == (5.0, found["sdpa"]["summary"])


def test_a_fault_in_half_precision_alone_is_a_bug(tmp_path):
    model = swap_attention(Net(dropout=0.0), functools.partial(faulty.attention, fault="bf16 only"))
    fit(model, watch(model, tmp_path), range(1, 3), torch.bfloat16)
    assert answers(tmp_path)[tmp_path.name]["answer"] == "bug"


@pytest.mark.parametrize("stops", [True, False])
def test_a_nan_is_traced_before_it_reaches_the_weights(stops, tmp_path):
    def masked(query, key, value, dropout_p):
        return reference(query, key, value, (torch.arange(20) < rows_seen[0])[:, None].expand(20, 20))

    def spoil(step, patches):
        rows_seen[0] = 19 if step == 3 else 20
        return patches

    rows_seen, model = [20], swap_attention(Net(), masked)
    if stops:
        with pytest.raises(NonFiniteError, match=r"step 3.*block\.attn"):
            fit(model, watch(model, tmp_path), spoil=spoil)
        assert all(parameter.isfinite().all() for parameter in model.parameters())
    else:
        fit(model, watch(model, tmp_path, stop_on_nan=False), spoil=spoil)
    assert record(tmp_path)["status"] == ("failed" if stops else "finished")
    assert record(tmp_path)["non_finite"]["remedy"] == "run check_attention on it to find the cause"
    assert answers(tmp_path)[tmp_path.name]["answer"] == "non-finite"
    if stops:
        write_report(compare([tmp_path]), tmp_path)
        assert "a loop of your own" in (tmp_path / "report.html").read_text()


def test_a_loop_with_little_to_go_on_is_told_so(tmp_path, capfd):
    model = nn.Sequential(nn.Flatten(), nn.Linear(160, 4))
    with watch(model, tmp_path / "a", name="by hand") as run:
        average = copy.deepcopy(model)
        model(batch(1)[0]).sum().backward()
        run.log({"train/loss": 1.0})
        average(batch(1)[0])  # a copy's pass is no step
        run.log({"val/top1": 0.8})
    assert [row["step"] for row in rows(tmp_path / "a")] == [1, 1]
    assert "nothing to probe" in capfd.readouterr().err
    found = answers(tmp_path)["by hand"]
    assert found["answer"] == "unknown"
    assert "diff_models" in found["summary"]


def test_mistakes_and_the_loops_own_error(tmp_path):
    with pytest.raises(ConfigError, match="mean"), watch(Net(), tmp_path) as run:
        run.log({"train/loss": torch.ones(3)}, step=1)
    assert record(tmp_path)["status"] == "failed"
    with pytest.raises(RunError, match="inside the block"):
        run.log({"train/loss": 1.0})


@pytest.mark.parametrize(
    ("ending", "status"),
    [(KeyboardInterrupt(), "interrupted"), (SystemExit(1), "interrupted"), (SystemExit(0), "finished")],
)
def test_a_loop_that_is_left_keeps_its_rows_and_says_how(ending, status, tmp_path):
    def leave(step, patches):
        if step == 3:
            raise ending
        return patches

    with pytest.raises(type(ending)):
        fit(model := Net(), watch(model, tmp_path), spoil=leave)
    assert (record(tmp_path)["status"], record(tmp_path)["steps"], len(rows(tmp_path))) == (status, 2, 2)


def test_a_trace_that_fails_does_not_hide_the_nan(tmp_path):
    def only_in_training(module, inputs):
        assert module.training, "no eval mode"

    (model := Net()).head.register_forward_pre_hook(only_in_training)
    with pytest.raises(
        NonFiniteError, match=r"step 1\. It could not be traced \(AssertionError: no eval mode"
    ):
        fit(model, watch(model, tmp_path), spoil=lambda step, patches: patches * torch.nan)


def loader(steps):
    return torch.utils.data.DataLoader([batch(step) for step in steps], batch_size=None)


class Own(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, number):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, number):
        self.log("val_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), batch_size=12)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def test_the_callback_for_ones_own_lightning_module(tmp_path):
    def trained(*callbacks):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", accumulate_grad_batches=2, callbacks=list(callbacks), **quiet
        )
        trainer.fit(module := Own(), loader(range(6)), loader([9]))
        return module.state_dict(), trainer.callback_metrics["val_acc"].item()

    weights, accuracy = trained(Watch(tmp_path, name="mine", accuracy="val_acc"))
    assert_same(weights, trained()[0])
    assert [sites["block.attn"]["upstream"] for sites in probes(tmp_path).values()] == ["real"] * 2
    assert 1 < rows(tmp_path, "train/loss")[0]["train/loss"] < 2
    assert answers(tmp_path)["mine"]["top1"] == pytest.approx(100 * accuracy)


def test_the_callback_refuses_a_percentage_as_its_fraction(tmp_path):
    class InPercent(Own):
        def validation_step(self, batch, index):
            self.log("val_acc", 62.5)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callback = Watch(tmp_path, accuracy="val_acc")
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], **quiet)
    with pytest.raises(ConfigError, match=r"is 62\.5, and must be a fraction"):
        trainer.fit(InPercent(), loader([0]), loader([9]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiler", [False, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_the_callback_counts_each_image_once(compiler, tmp_path, monkeypatch):
    counts = []
    monkeypatch.setattr(Recorder, "log_speed", lambda self, step, images: counts.append(images))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[Watch(tmp_path)], **quiet)
    trainer.fit(ViTClassifier(Net(), compile=compiler), loader(range(20)))
    assert (counts, list(probes(tmp_path))) == ([10 * 12], [1, 20])


@pytest.mark.slow
def test_it_imports_without_lightning_hydra_or_wandb():
    program = "import sys; from vitmask import watch, diff_models; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"lightning", "hydra", "wandb"} & set(loaded)
