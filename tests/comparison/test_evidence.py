"""`luck` needs evidence. Each case here is real runs with a real cause, which was once called luck."""

import json
import re

import pytest
import torch
import torch.nn.functional as F

from tests import datasets
from tests.commands import checkpoint, losses, record, train
from tests.numerics import faulty
from tests.recording.loops import Net, batch
from vitmask import swap_attention, watch
from vitmask.attention import reference
from vitmask.comparison.report import as_json
from vitmask.comparison.verdicts import compare

SMALL = ["model.depth=1", "model.embed_dim=16", "trainer.max_steps=2", "trainer.limit_val_batches=1"]


def assert_short(arms):
    """Every summary that a test of the answers sees is held to its length."""
    for arm in arms.values():
        lengths = [len(sentence.split()) for sentence in re.split(r"(?<=\.) ", arm["summary"])]
        assert len(lengths) in (2, 3), arm["summary"]
        assert max(lengths) <= 20, arm["summary"]
        assert sum(lengths) <= 40, arm["summary"]
        assert not re.search(r"vitmask check|check_attention", arm["summary"]) or arm["answer"] != "bug"


def assert_answer(folder, answer, words, **options):
    """Of the one arm that is not the baseline."""
    assert_short(arms := as_json(compare([folder], **options))["backends"])
    (arm,) = (arm for arm in arms.values() if arm["outcome"] != "baseline")
    assert arm["answer"] == answer, arm["summary"]
    assert words in arm["summary"]


@pytest.mark.parametrize("other", ["attention=reference", "attention=gated", "seed=1"])
def test_the_file_behind_the_weights_changed(other, tmp_path):
    saved, file = checkpoint(train(tmp_path / "first", *SMALL)), tmp_path / "weights.ckpt"
    for name, overrides in {"a": [], "b": [other]}.items():
        torch.save(saved, file)
        train(tmp_path / "runs" / name, *SMALL, f"model.weights={file}", *overrides)
        saved["state_dict"]["head.weight"] = saved["state_dict"]["head.weight"].flip(0)  # of the same norm
    assert_answer(tmp_path / "runs", "unknown", "weights file")


def test_images_were_edited_in_place(tmp_path):
    root = datasets.folders(tmp_path / "data")
    data = [*SMALL, "data=imagenet", f"data.root={root}", "model=vit_micro", "data.workers=0"]
    train(tmp_path / "runs" / "a", *data)
    image = sorted(root.glob("train/*/*"))[13]
    content = bytearray(image.read_bytes())
    content[-9] ^= 1
    image.write_bytes(content)
    train(tmp_path / "runs" / "b", *data, "attention=reference")
    assert_answer(tmp_path / "runs", "unknown", "training data")


@pytest.mark.parametrize("backend", ["reference", "gated"])
def test_the_clock_stopped_one_run(backend, tmp_path):
    train(tmp_path / "a", *SMALL)
    train(tmp_path / "b", *SMALL, f"attention={backend}", "+trainer.max_time={milliseconds:1}")
    assert_answer(tmp_path, "unknown", "It ended at step 1, and sdpa at step 2.")


def test_early_stopping_may_end_two_arms_apart(tmp_path):
    never_better = ["callbacks=early_stopping", "callbacks.early_stopping.min_delta=100"]
    recipe = [
        *SMALL[:2],
        "trainer.max_steps=6",
        "trainer.val_check_interval=1",
        "trainer.limit_val_batches=1",
    ]
    plain = train(tmp_path / "change" / "a", *recipe)
    stopped = train(tmp_path / "change" / "b", *recipe, *never_better)
    assert record(stopped)["last_step"] < record(plain)["last_step"]
    assert_answer(tmp_path / "change", "variant", "meant to differ")

    def as_reference(callbacks, max_time=None):
        about = record(plain)
        about["config"] |= {"attention": {"name": "reference"}, "callbacks": callbacks}
        (plain / "run.json").write_text(json.dumps(about))
        about = record(stopped)
        about["config"]["trainer"]["max_time"] = max_time
        (stopped / "run.json").write_text(json.dumps(about))

    as_reference({})
    assert_answer(tmp_path, "unknown", "It ended at step 6")
    as_reference(callbacks := record(stopped)["config"]["callbacks"])
    assert_answer(tmp_path, "luck", "the same computation")
    as_reference(callbacks, max_time="00:00:00:01")
    assert_answer(tmp_path, "unknown", "It ended at step 6")


def test_another_split_of_the_batch_draws_other_dropout(tmp_path):
    recipe = [*SMALL, "model.drop_rate=0.5", "model.drop_path_rate=0.5", "model.proj_drop_rate=0.5"]
    whole = train(tmp_path / "a", *recipe)
    split = train(tmp_path / "b", *recipe, "attention=reference", "trainer.accumulate_grad_batches=2")
    assert losses(split) != pytest.approx(losses(whole), rel=1e-3)
    assert_answer(tmp_path, "luck", "the same computation")


def test_a_best_value_of_its_own_makes_a_variant(tmp_path):
    for name, best in {"sdpa": "false", "reference": "true"}.items():
        for value in ("false", "true"):
            run = train(tmp_path / f"{name}-{value}-0", *SMALL, f"attention={name}", f"model.qk_norm={value}")
            for seed in (0, 1):
                copy = run.with_name(f"{name}-{value}-{seed}")
                copy.mkdir(exist_ok=True)
                about = record(run)
                about["config"]["seed"] = seed
                (copy / "run.json").write_text(json.dumps(about))
                (copy / "probes.jsonl").write_bytes((run / "probes.jsonl").read_bytes())
                score = {"step": 2, "train/loss": 1.0, "val/top1": 87.3 if value == best else 50.0}
                (copy / "metrics.jsonl").write_text(json.dumps(score) + "\n")
    assert_answer(tmp_path, "variant", "At model.qk_norm=", best_of="model.qk_norm")


def loop(folder, name, *, attention=reference, numbers=range(1, 7), change=None, config=None, **options):
    """A watched loop. `change` may alter the model, the optimiser or the batch of each step."""
    model = Net(dropout=0.0) if name == "stock" else swap_attention(Net(dropout=0.0), attention)
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    with watch(model, folder / name, config=config, probe_every=options.get("probe_every", 2)) as run:
        for done, number in enumerate(numbers):
            patches, labels = batch(done)
            if change:
                change(done, model, optimizer.param_groups[0], patches, labels)
            with torch.autocast("cpu", torch.bfloat16, enabled=options.get("bf16", False)):
                loss = F.cross_entropy(model(patches), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log({options.get("loss", "train/loss"): loss}, step=number)
        run.log({"val/top1": 80.0 + (name != "stock")}, step=number)


@pytest.mark.parametrize("key", ["trainer", "checkpoint", "callbacks", "attention.drop"])
def test_any_key_of_a_watched_config_counts(key, tmp_path):
    loop(tmp_path, "stock", config={key: {"clip": 1}}), loop(tmp_path, "mine", config={key: {"clip": 2}})
    assert_answer(tmp_path, "variant", "meant to differ")


def test_a_late_bug_is_seen_although_the_steps_begin_again(tmp_path):
    def attention(query, key, value):
        return faulty.attention(query, key, value, fault="no_scale") if late else reference(query, key, value)

    def change(done, *_):
        late.extend([done] * (done >= 4))

    late, numbers = [], [1, 2] * 3
    loop(tmp_path, "stock", numbers=numbers)
    loop(tmp_path, "mine", numbers=numbers, attention=attention, change=change)
    assert_answer(tmp_path, "bug", "The scale is missing")


def test_a_stored_run_whose_steps_began_again_lacks_its_probes(tmp_path):
    loop(tmp_path, "stock"), loop(tmp_path, "mine")
    log = tmp_path / "mine" / "metrics.jsonl"
    log.write_text(log.read_text() * 2)
    assert_answer(tmp_path, "unknown", "a bug is not ruled out")


@torch.no_grad()
def reordered(done, model, *_):
    if done == 0:
        model.head.weight.copy_(model.head.weight.flip(0))


@pytest.mark.parametrize(
    ("options", "answer", "words"),
    [
        ({}, "luck", "amplified rounding"),
        ({"change": reordered}, "unknown", "Its first weights differ"),
        ({"change": lambda done, model, group, x, y: x.mul_(2)}, "unknown", "Its first batch differs"),
        ({"change": lambda done, model, group, x, y: y.copy_(y.roll(1))}, "unknown", "another gradient"),
        ({"change": lambda done, model, group, x, y: done == 2 and y.zero_()}, "unknown", "Its first losses"),
        (
            {"change": lambda done, model, group, x, y: done == 5 and x[-1].zero_()},
            "unknown",
            "step 6, its batch",
        ),
        (
            {"change": lambda done, model, group, x, y: done == 5 and group.update(lr=0.0)},
            "unknown",
            "step 6, its optimiser's settings",
        ),
        ({"numbers": range(1, 6)}, "unknown", "It ended at step 5, and stock at step 6."),
        (
            {"attention": F.scaled_dot_product_attention, "bf16": True},
            "unknown",
            "in bf16, and stock in float32",
        ),
        ({"loss": "loss"}, "unknown", "no train/loss"),
    ],
)
def test_what_sets_two_loops_apart_is_named(options, answer, words, tmp_path):
    loop(tmp_path, "stock"), loop(tmp_path, "mine", **options)
    assert_answer(tmp_path, answer, words)


@pytest.mark.parametrize("unprobed", ["stock", "mine"])
@pytest.mark.parametrize("kept", [slice(1), slice(None, None, 3)], ids=["the end", "the middle"])
def test_probes_must_cover_both_runs(unprobed, kept, tmp_path):
    for name in ("stock", "mine"):
        loop(tmp_path, name, numbers=[1, 40, 80, 120], probe_every=1)
    assert_answer(tmp_path, "luck", "the same computation")
    log = tmp_path / unprobed / "probes.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([lines[0], lines[-1]] if kept.step else lines[kept]))
    assert_answer(tmp_path, "unknown", f"Probes missed steps of {unprobed} after step 1,")
