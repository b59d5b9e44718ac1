"""Runs with extra losses, schedules, stacks and whole modules; hand-written and stock models; freezing."""

import copy
import csv
import json

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger

from tests.attention.test_swap import tiny_vit
from tests.commands import (
    ROOT,
    assert_same_run,
    checkpoint,
    interrupted,
    losses,
    record,
    resumed,
    rows,
    train,
)
from tests.training.ideas import PlainViT, ValueMix
from vitmask import swap_attention
from vitmask.cli.main import main
from vitmask.comparison.report import as_json
from vitmask.comparison.verdicts import compare
from vitmask.training import ViTClassifier, maps

IDEAS = ROOT / "tests" / "training" / "ideas.py"
STEADY = ["optim.warmup_steps=0", "optim.ema_decay=1e-9", "trainer.limit_val_batches=1"]
MIX = [f"attention={IDEAS}:ValueMix", *STEADY]
SPLIT = ["trainer.devices=2", "trainer.accumulate_grad_batches=3", "model.grad_checkpointing=true"]
CAIT = ["model.name=cait_xxs24_224", "model.embed_dim=16", "data.image_size=32"]
slow = pytest.mark.slow


def column(run, key):
    return [row[key] for row in rows(run, key)]


def assert_close_runs(ours, theirs):
    assert rows(ours) == [pytest.approx(row, rel=1e-3) for row in rows(theirs)]


def by_hand(stock, asides, images, progress):
    """`ValueMix`'s logits and its losses that have a gradient, with no part of vitmask."""
    x, first, drift = stock._pos_embed(stock.patch_embed(images)), None, 0
    for block in stock.blocks:
        query, key, value = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        first = value if first is None else first
        mixed, drift = value + progress * (first - value), drift + (value - first).square().mean()
        x = x + block.attn.proj(F.scaled_dot_product_attention(query, key, mixed).transpose(1, 2).flatten(2))
        x = x + block.mlp(block.norm2(x))
    return stock.forward_head(stock.norm(x)), drift, asides.square().sum()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiler", [pytest.param(False, marks=slow), "aot_eager"])
def test_under_a_stock_trainer_they_train_as_a_loop_written_out_does(compiler, tmp_path):
    stock, asides = tiny_vit(), torch.ones(2, requires_grad=True)
    images, labels = torch.randn(12, 3, 32, 32), torch.randint(2, (12,))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 2)

    def classifier(**options):
        model = swap_attention(copy.deepcopy(stock), ValueMix)
        model.set_grad_checkpointing(not compiler or torch.__version__ >= "2.14")  # older ones refuse both
        return ViTClassifier(
            model, lr=0.1, min_lr=0.1, warmup_steps=0, weight_decay=0, clip_norm=None, **options
        )

    class CompileOnce(lightning.Callback):
        def on_train_batch_end(self, *hook):
            torch.compiler.set_stance("fail_on_recompile")

    torch.compiler.reset()
    module, unused = classifier(compile=compiler, name="sgd", momentum=0.5), classifier()
    options = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    logger = CSVLogger(tmp_path)
    trainer = lightning.Trainer(
        max_epochs=1,
        accumulate_grad_batches=2,
        log_every_n_steps=1,
        logger=logger,
        callbacks=[CompileOnce()],
        **options,
    )
    with torch.compiler.set_stance("default"):
        trainer.fit(module, loader)

    optimizer, expected = torch.optim.SGD([*stock.parameters(), asides], 0.1, 0.5, nesterov=True), []
    for step, chosen in enumerate(torch.arange(12).split(4)):
        logits, drift, aside = by_hand(stock, asides, images[chosen], step / 3)
        loss = F.cross_entropy(logits, labels[chosen]) + drift + aside + step + step / 3
        expected.append(pytest.approx([loss.item(), drift.item(), aside.item(), step, step / 3], rel=1e-4))
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    with open(logger.experiment.metrics_file_path) as file:
        names = ("loss", "drift", "aside", "step", "progress")
        assert [[float(row[f"train/{name}"]) for name in names] for row in csv.DictReader(file)] == expected

    saved = trainer.checkpoint_callback.best_model_path
    (scores,) = lightning.Trainer(logger=False, **options).validate(unused, loader, saved, verbose=False)
    final = F.cross_entropy(by_hand(stock, asides, images, 1)[0], labels)
    assert scores["val/loss"] == pytest.approx(final.item(), rel=1e-4)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("mixed"), *MIX)


def test_a_run_logs_each_extra_loss_and_its_weights_keep_their_progress(mixed, tmp_path):
    assert column(mixed, "train/step") == [0, 1, 2, 3]
    assert column(mixed, "train/progress") == [0, 0.25, 0.5, 0.75]
    assert column(mixed, "train/aside")[0] == 2 > column(mixed, "train/aside")[-1]
    for row in rows(mixed, "train/loss"):
        extra = sum(row[f"train/{name}"] for name in ("drift", "aside", "step", "progress"))
        assert row["train/loss"] - extra == pytest.approx(2.3, abs=0.4)
    result = record(mixed)["result"]
    assert result["val/ema_loss"] == pytest.approx(result["val/loss"], rel=1e-6)
    scoring = [MIX[0], "data.batch_size=12", "trainer.limit_val_batches=1", "trainer.accelerator=cpu"]
    assert main(["eval", f"model.weights={mixed}", *scoring, f"hydra.run.dir={tmp_path}"]) == 0
    assert record(tmp_path)["result"]["val/loss"] == pytest.approx(result["val/loss"], rel=1e-6)


def test_ranks_accumulation_and_checkpointing_change_nothing(mixed, tmp_path):
    assert_close_runs(train(tmp_path, *MIX, *SPLIT, "trainer.log_every_n_steps=3"), mixed)


def test_they_resume_to_the_same_bits_and_probes(mixed, tmp_path, capfd):
    assert_same_run(resumed(interrupted(tmp_path, 2, *MIX)), mixed)
    assert rows(tmp_path, file="probes.jsonl") == rows(mixed, file="probes.jsonl")
    assert "gradient" not in capfd.readouterr().err


@slow
def test_a_compiled_run_is_the_same(mixed, tmp_path):
    torch.compiler.reset()
    assert_close_runs(train(tmp_path, *MIX, "trainer.compile=aot_eager", "probes.enabled=false"), mixed)


def test_a_nan_in_an_extra_loss_is_replayed_at_its_own_step(tmp_path, capfd):
    train(
        tmp_path, *MIX, "attention.nan_at=1", "trainer.log_every_n_steps=4", "probes.enabled=false", expect=1
    )
    assert "not finite at step 2. The attention gave context.add_loss a `aside`" in capfd.readouterr().err


def test_a_whole_module_records_the_true_parameter_count(mixed, tmp_path):
    run = train(tmp_path, f"attention={IDEAS}:OneKeyHead", *STEADY)
    stock, own = 4 * 64 * 65, 64 * 65 + 32 * 65
    assert record(run)["parameters"] == record(mixed)["parameters"] + 2 * (own - stock - 1)
    assert column(run, "train/keys")[0] == 0 < column(run, "train/keys")[1]


@slow
@pytest.mark.parametrize("attention", [f"{IDEAS}:OneKeyHead", f"rope+{IDEAS}:ValueMix+gated"])
def test_a_whole_module_and_a_stack_split_compile_and_resume(attention, tmp_path):
    common = [f"attention={attention}", *STEADY]
    whole, split = train(tmp_path / "whole", *common), train(tmp_path / "split", *common, *SPLIT)
    assert_close_runs(split, whole)
    assert_same_run(resumed(interrupted(tmp_path / "stopped", 2, *common, *SPLIT)), split)
    torch.compiler.reset()
    compiled = ["trainer.compile=aot_eager", "model.grad_checkpointing=true"]
    assert_close_runs(train(tmp_path / "compiled", *common, *compiled), whole)
    assert as_json(compare([whole]))["backends"].popitem()[1]["numerics"] == "rounding"


def test_a_hand_written_model_is_compared_with_its_stock_self_and_has_maps(tmp_path, capfd, monkeypatch):
    own, drawn, measure = f"model._target_={IDEAS}:PlainViT", [], maps.measure_maps
    common = [own, "data.mean=[0.5,0.5,0.5]", "data.std=[0.5,0.5,0.5]", "trainer.limit_val_batches=1"]
    runs = [train(tmp_path / name, *common, f"attention={name}") for name in ("stock", "masked_safe")]
    assert "stock with nothing swapped; probes reach 2 sites (python kernel)" in capfd.readouterr().out
    found = as_json(compare([tmp_path]))["backends"]
    assert (found["stock"]["answer"], found["masked_safe"]["answer"]) == ("baseline", "luck")

    monkeypatch.setattr(maps, "measure_maps", lambda *given: drawn.append(measure(*given)) or drawn[-1])
    monkeypatch.setattr("vitmask.runs.maps.write_maps", lambda *given: [])
    assert [main(["maps", str(run), own]) for run in runs] == [0, 0]
    assert "1 prefix token(s), then 4 x 4 patches" in capfd.readouterr().out
    (model := PlainViT(10, 2)).load_state_dict(checkpoint(runs[0])["state_dict"])
    for (image, *_), left_out in drawn:
        pixels = (torch.tensor(image.pixels).permute(2, 0, 1).expand(3, -1, -1) / 127.5 - 1)[None]
        tokens = torch.cat([model.first, model.embed(F.unfold(pixels, 7, stride=7).mT)], 1)
        query, key, _ = model.layers[0].qkv(tokens[0]).view(17, 3, 2, 8).permute(1, 2, 0, 3)
        expected = (query @ key.mT / 8**0.5).softmax(-1)[:, 0, 1:].view(2, 4, 4)
        torch.testing.assert_close(torch.tensor(image.sites["layers.0"].weights), expected)
        assert not left_out


def test_a_model_with_no_attention_is_a_baseline(tmp_path, capfd):
    run = train(tmp_path / "run", f"model._target_={IDEAS}:convolutional", "attention=stock")
    assert "probes find no attention" in capfd.readouterr().out
    assert record(run)["attention"]["sites"] == []
    found = as_json(compare([run]))["backends"]["stock"]
    assert (found["answer"], found["numerics"]) == ("baseline", "unknown")
    assert found["summary"].startswith("It is the baseline. It scores")  # with no claim that it is sound


def test_talking_heads_train_as_they_are_and_no_backend_takes_their_place(tmp_path, capfd):
    run = train(tmp_path / "stock", *CAIT, "attention=stock", "trainer.max_steps=1")
    assert "and cannot reach blocks.0.attn, blocks.1.attn" in capfd.readouterr().out
    assert record(run)["attention"]["sites"] == ["blocks_token_only.0.attn", "blocks_token_only.1.attn"]
    assert "probes cannot reach blocks.0.attn" in compare([run]).notes[0]
    assert not train(tmp_path / "refused", *CAIT, "attention=masked_safe", expect=1).exists()
    message = capfd.readouterr().err
    assert all(
        words in message for words in ("blocks.0.attn (TalkingHeadAttn)", "`linear`", "attention=stock")
    )


@slow
@pytest.mark.parametrize(
    "model",
    [
        ["model._target_=torchvision.models.swin_t"],
        ["model._target_=torchvision.models.swin_v2_t"],
        ["model.name=levit_128s", "data.image_size=64"],
    ],
)
def test_published_hand_written_models_train_as_their_stock_selves(model, tmp_path):
    small = ["model.depth=null", "trainer.max_steps=2", "data.batch_size=4", "trainer.limit_val_batches=1"]
    train(tmp_path, "-m", "attention=stock,masked_safe", *model, *small)
    found = json.loads((tmp_path / "comparison.json").read_text())["backends"]
    assert (found["stock"]["answer"], found["masked_safe"]["answer"]) == ("baseline", "luck")


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=slow)])
def test_frozen_parameters_stay_as_they_were(devices, tmp_path, capfd):
    frozen = ['model.freeze=["blocks.*",patch_embed,"pos_*"]', f"trainer.devices={devices}", *STEADY]
    halfway = checkpoint(run := interrupted(tmp_path / "run", 2, *frozen))["state_dict"]
    final = checkpoint(resumed(run))["state_dict"]
    moved = {key.partition(".")[0] for key in final if not torch.equal(final[key], halfway[key])}
    assert moved == {"fc_norm", "head"}
    printed = capfd.readouterr()
    assert f"; {2 * 64 + 65 * 10} of them train" in printed.out
    assert "gradient" not in printed.err
    assert record(run)["attention"]["kernel"] == "flash_cpu"
    if devices > 1:
        assert_same_run(run, train(tmp_path / "whole", *frozen))
        assert len(losses(run)) == 4


@pytest.mark.parametrize(
    ("pattern", "cause"), [("layers.*", "start with pos_embed"), ("*", "no parameter to")]
)
def test_freezing_nothing_or_everything_is_refused(pattern, cause, tmp_path, capfd):
    assert not train(tmp_path / "run", f'model.freeze=["{pattern}"]', expect=1).exists()
    assert cause in capfd.readouterr().err
