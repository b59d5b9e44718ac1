import json
import math
import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests import datasets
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
from vitmask.backend_names import VARIANTS
from vitmask.cli.compose import compose
from vitmask.cli.main import main
from vitmask.comparison.report import as_json
from vitmask.comparison.verdicts import compare
from vitmask.training import maps

FILE = ROOT / "tests" / "attention" / "own_variants.py"
TEMPERED = [f"attention={FILE}:Tempered", "attention.start=0.5", "attention.variant=true"]
KEY = "blocks.1.attn.attention_backend.temperature"


def score(weights, directory, *overrides, expect=0):
    small = ["data.batch_size=12", "trainer.limit_val_batches=5", "trainer.accelerator=cpu"]
    assert (
        main(["eval", f"model.weights={weights}", *small, *overrides, f"hydra.run.dir={directory}"]) == expect
    )
    return None if expect else record(directory)["result"]


def probed(run, key):
    return [site[key] for row in rows(run, file="probes.jsonl") for site in row["sites"].values()]


def verdicts(folder):
    return json.loads((folder / "comparison.json").read_text())["backends"]


@pytest.fixture(scope="module")
def tempered(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("tempered"), *TEMPERED, "optim.warmup_steps=0", "optim.ema_decay=0.5"
    )


def test_parameters_train_save_and_agree_between_ranks(tempered, tmp_path):
    saved = checkpoint(tempered)
    assert len(saved["state_dict"][KEY].unique()) == 4
    assert not torch.equal(saved["state_dict_ema"][KEY], saved["state_dict"][KEY])
    other = ["trainer.devices=2", "model.grad_checkpointing=true", "optim.warmup_steps=0"]
    shared = checkpoint(train(tmp_path, *TEMPERED, *other))
    torch.testing.assert_close(shared["state_dict"][KEY], saved["state_dict"][KEY], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(
            [*TEMPERED, "trainer.precision=bf16-mixed", "optim.layer_decay=0.5"], marks=pytest.mark.slow
        ),
        ["attention=relative_bias", "input=native", "optim.ema_decay=0.5", "optim.layer_decay=0.5"],
        pytest.param(
            ["attention=relative_bias", "input=native", "trainer.precision=16-mixed"], marks=pytest.mark.slow
        ),
    ],
)
def test_they_resume_to_the_same_bits(overrides, tmp_path):
    assert_same_run(
        resumed(interrupted(tmp_path / "run", 2, *overrides)), train(tmp_path / "whole", *overrides)
    )


def test_the_models_own_weights_start_as_under_sdpa(tmp_path):
    runs = [train(tmp_path / name, f"attention={name}", "optim.lr=0") for name in ("sdpa", "gated")]
    assert len({record(run)["start"]["fingerprint"] for run in runs}) == 1
    plain, gated = map(checkpoint, runs)
    assert len(gated["state_dict"]) == len(plain["state_dict"]) + 2
    assert all(torch.equal(gated["state_dict"][key], tensor) for key, tensor in plain["state_dict"].items())


def test_stock_weights_load_into_some_sites_and_the_fresh_parameters_are_named(tmp_path, capfd):
    stock = train(tmp_path / "stock")
    run = train(tmp_path / "run", f"model.weights={stock}", "attention=sinks", "attention.sites=[-1]")
    assert "start fresh (blocks.1.attn.attention_backend.sinks)" in capfd.readouterr().out
    kernels = record(run)["attention"]["kernel_by_site"]
    assert kernels == {"blocks.0.attn": "flash_cpu", "blocks.1.attn": "cpu_fma"}
    later = ["train", f"from_run={stock}", "attention=gated", "trainer.max_steps=6", "optim.ema_decay=0.9"]
    assert main([*later, f"hydra.run.dir={tmp_path / 'later'}"]) == 0
    steps = [state["step"].item() for state in checkpoint(tmp_path / "later")["optimizer"]["state"].values()]
    assert (len(losses(tmp_path / "later")), set(steps), steps.count(2)) == (2, {2, 6}, 2)


def test_an_instance_that_all_sites_share_is_averaged_once_and_takes_no_weights_by_site(
    tempered, tmp_path, capfd
):
    shared = f"attention={FILE}:shared"
    two_steps = ["trainer.max_steps=2", "optim.warmup_steps=0", "optim.ema_decay=0.5", "optim.lr=0.1"]
    run = train(tmp_path / "run", shared, *two_steps, "checkpoint.keep_last=2", "checkpoint.every_n_steps=1")
    first, second = map(torch.load, sorted((run / "checkpoints").glob("step-*")))
    torch.testing.assert_close(
        second["state_dict_ema"][KEY], (first["state_dict"][KEY] + 2 * second["state_dict"][KEY]) / 3
    )
    score(tempered, tmp_path / "lost", shared, expect=1)
    assert "would be lost" in capfd.readouterr().err


def test_weights_bring_their_built_in_attention(tmp_path, capfd):
    run = train(
        tmp_path / "run", "attention=softcap", "attention.cap=0.01", "attention.sites=[0]", "optim.lr=1"
    )
    bare = shutil.copy(run / "checkpoints" / "last.ckpt", tmp_path / "bare.pt")
    for number, weights in enumerate([run, bare]):
        assert score(weights, tmp_path / str(number)) == pytest.approx(record(run)["result"], rel=1e-6)
    assert score(run, tmp_path / "other", "attention=sdpa") != pytest.approx(record(run)["result"], rel=1e-6)
    assert "they were trained with softcap+cap=0.01" in capfd.readouterr().out
    assert record(train(tmp_path / "tuned", f"model.weights={run}"))["backend"] == record(run)["backend"]


@pytest.mark.slow
def test_a_sweep_names_its_jobs_after_the_attention_that_the_weights_bring(tmp_path):
    run = train(tmp_path / "run", "attention=softcap", "attention.cap=0.01")
    (tuned,) = train(tmp_path / "tuned", "-m", f"model.weights={run}").glob("softcap*")
    assert record(tuned)["backend"] == record(run)["backend"]


def test_the_users_own_is_asked_for_and_its_weights_are_never_lost(tempered, tmp_path, capfd):
    commands = [
        ["eval", f"model.weights={tempered}"],
        ["train", f"from_run={tempered}"],
        ["maps", str(tempered)],
    ]
    for command in commands:
        assert main([*command, f"hydra.run.dir={tmp_path / 'refused'}"]) == 1
        named = shlex.split(capfd.readouterr().err.rpartition(" add ")[2])
        assert sorted(named) == sorted(TEMPERED)
    scored = score(tempered, tmp_path / "scored", *named)
    assert scored["val/loss"] == pytest.approx(record(tempered)["result"]["val/loss"], rel=1e-6)
    score(tempered, tmp_path / "lost", "attention=sdpa", expect=1)
    assert "would be lost" in capfd.readouterr().err


def test_a_downloaded_run_runs_none_of_the_code_that_it_names(tmp_path, capfd):
    (trap := tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    run = train(tmp_path / "theirs", "logger=csv").rename(tmp_path / "downloaded")
    honest = record(run)
    for change in (
        {"callbacks": {"trap": {"_target_": f"{trap}:Trap"}}},
        {"attention": {"name": "flex", "fn": None, "score_mod": f"{trap}:trap"}},
        {"attention": {"name": "window", "fn": None, "reference": f"{trap}:trap"}},
    ):
        (run / "run.json").write_text(json.dumps(honest | {"config": honest["config"] | change}))
        assert (
            main(["train", f"from_run={run}", "trainer.max_steps=5", f"hydra.run.dir={tmp_path / 'new'}"])
            == 1
        )
        assert f"={trap}:" in capfd.readouterr().err
        main(
            [
                "eval",
                f"model.weights={run}",
                "trainer.fast_dev_run=true",
                f"hydra.run.dir={tmp_path / 'eval'}",
            ]
        )
    assert not (tmp_path / "sprung").exists()


def test_one_sweep_mixes_names_and_addresses_and_judges_each_by_its_own_yardstick(tmp_path):
    choices = f"attention=sdpa,window,{FILE}:Detached,tests.attention.own_variants.squared"
    found = verdicts(train(tmp_path, "-m", choices, "attention.variant=true"))
    judged = {name: (v["numerics"], v["decided_by"]["judged_against"]) for name, v in found.items()}
    assert judged == {
        "sdpa": ("rounding", "softmax"),
        "window": ("rounding", "itself"),
        "squared": ("rounding", "itself"),
        "Detached": ("different", "itself"),
    }
    assert (found["window"]["answer"], found["squared"]["answer"]) == ("variant", "variant")
    assert "formula itself is unchecked" in found["window"]["decided_by"]["explanation"]
    assert f"attention={FILE}:Detached" in record(tmp_path / "Detached-seed0")["command"]
    assert probed(tmp_path / "window-seed0", "entropy") == pytest.approx([math.log(9) - 0.005] * 4, abs=0.005)
    assert probed(tmp_path / "squared-seed0", "entropy") == [None] * 4


def test_probes_hold_a_variant_to_its_reference(tmp_path):
    for axis in (-1, -2):
        overrides = [
            f"attention={FILE}:capped",
            f"attention.reference={FILE}:plainly_capped",
            "attention.cap=0.05",
        ]
        train(tmp_path / str(axis), *overrides, f"attention.axis={axis}", "attention.sites=[1]")
    backends = as_json(compare([tmp_path]))["backends"]  # the command would also draw the report
    assert [found["numerics"] for found in backends.values()] == ["rounding", "different"]


def test_flex_says_that_it_is_dense(tmp_path, capfd):
    run = train(
        tmp_path, "attention=flex", f"attention.score_mod={FILE}:alibi", f"attention.mask_mod={FILE}:nearby"
    )
    assert "flex+mask_mod=nearby+score_mod=alibi at 2 sites (dense kernel)" in capfd.readouterr().out
    assert max(probed(run, "budget_used")) < 1


@pytest.mark.slow
def test_an_unrelated_edit_does_not_split_the_seeds_and_a_real_one_does(tmp_path):
    source = shutil.copy(FILE, tmp_path / "mine.py")
    edits = [("", ""), ("def squared(", "# a note\ndef renamed("), ("cap=2.0, axis", "cap=2.25, axis")]
    for seed, (old, new) in enumerate(edits):
        source.write_text(source.read_text().replace(old, new))
        train(tmp_path / str(seed), f"attention={source}:capped", f"seed={seed}", "probes.enabled=false")
    assert main(["compare", str(tmp_path)]) == 0
    assert sorted(len(found["runs"]) for found in verdicts(tmp_path).values()) == [1, 2]


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ([f"attention={FILE}:WithoutSite"], "def __init__(self, site, ...)"),
        pytest.param(
            [f"attention={FILE}:Tempered", "attention.stat=1"], "Remove that key", marks=pytest.mark.slow
        ),
        ([f"attention={FILE}:WrongHeads"], "own_variants.py, line"),
        ([f"attention={FILE}:InPlace"], "backward pass fails"),
        (["attention=sinks", "attention.sites=[0]", "optim.name=adahessian"], "second derivatives"),
        (["attention=window", "attention.size=4"], "must be odd"),
        (["attention=sigmoid", "attention.bias=4"], "Remove that key"),
        (["attention=gated", "attention.sites=[layers.*]"], "matches none of the model's 2 sites"),
        pytest.param(["attention=gated", "attention.sites=[2]"], "matches none", marks=pytest.mark.slow),
        (["attention=window", "model.global_pool=map"], "attention.sites"),
    ],
)
def test_a_mistake_gets_a_few_lines_before_training(overrides, remedy, tmp_path, capfd):
    assert not train(tmp_path / "run", *overrides, expect=1).exists()
    message = capfd.readouterr().err
    assert remedy in message
    assert len(message.splitlines()) <= 2


def test_a_parameter_outside_the_model_is_refused(tmp_path, capfd):
    train(tmp_path, f"attention={FILE}:with_a_global", expect=1)
    assert "neither trained nor saved" in capfd.readouterr().err


def test_maps_show_the_backends_real_weights(tmp_path, monkeypatch):
    run, drawn = train(tmp_path / "run", "attention=window", "attention.sites=[0]"), []
    measure = maps.measure_maps
    monkeypatch.setattr(maps, "measure_maps", lambda *given: drawn.append(measure(*given)) or drawn[0])
    datasets.picture(0).save(photo := tmp_path / "a=$x$.jpg")
    assert main(["maps", str(run), str(photo), "--out", str(tmp_path / "maps"), "--query", "0", "3"]) == 0
    (image,), _ = drawn[0]
    near, everywhere = (site.weights for site in image.sites.values())
    assert np.array_equal(near.max(0) > 0, np.pad(np.ones((3, 3), bool), ((0, 1), (1, 0))))
    assert everywhere.min() > 0
    assert near.sum((1, 2)) == pytest.approx(1)
    # So early the weights are all but even, and the distance is that between two patches of 7 px at random.
    places = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    found = json.loads((tmp_path / "maps" / "maps.json").read_text())["sites"]["blocks.1.attn"]
    assert found["mean_distance_px"] == pytest.approx(
        [7 * torch.cdist(places, places).mean().item()] * 4, rel=0.01
    )
    assert [Image.open(file).format for file in (tmp_path / "maps").glob("*.png")] == ["PNG"] * 2


def test_maps_of_the_runs_own_images_leave_out_what_has_no_weights(tmp_path, capfd):
    backend = [f"attention={FILE}:squared", "attention.sites=[0]"]
    run = train(tmp_path, *backend, "model.class_token=true", "model.global_pool=map")
    assert main(["maps", str(run), *backend]) == 0
    warnings = capfd.readouterr().err
    assert "no map of blocks.0.attn: its output is not a weighted sum" in warnings
    assert "no map of attn_pool" in warnings
    assert list(json.loads((run / "maps" / "maps.json").read_text())["sites"]) == ["blocks.1.attn"]
    assert len(list(run.glob("maps/*.png"))) == 5


def test_the_study_covers_every_variant():
    text = (ROOT / "configs" / "experiment" / "variants.yaml").read_text()
    assert f"attention: {','.join(['sdpa', *VARIANTS])}\n" in text
    assert [compose([f"attention={name}"])["attention"]["name"] for name in VARIANTS] == list(VARIANTS)
