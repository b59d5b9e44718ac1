"""Stacks such as `rope+gated`, and `stock`: choosing them, their options and titles, and runs with them."""

import json
import os
from pathlib import Path

import pytest
import torch

from tests.commands import assert_same_run, checkpoint, interrupted, record, resumed, train, train_command
from vitmask.attention import masked_safe, variants
from vitmask.attention.registry import load_attention
from vitmask.cli.compose import compose
from vitmask.cli.main import main
from vitmask.distributed.resources import usable_cores
from vitmask.errors import VitmaskError
from vitmask.settings import Settings

TINY = ["model.embed_dim=16", "model.num_heads=2", "trainer.limit_val_batches=1", "probes.enabled=false"]
CODE = """\
import torch


class Tempered(torch.nn.Module):
    variant = True

    def __init__(self, site, inner, size=1, gated=False):
        super().__init__()
        self.inner, self.temperature = inner, torch.nn.Parameter(torch.ones(1))

    def forward(self, query, key, value, attn_mask=None):
        return self.inner(query / self.temperature, key, value, attn_mask)


def plain(query, key, value, attn_mask=None):
    mask = attn_mask
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)


def halved(score, batch, head, q_idx, kv_idx):
    return score / 2
"""


@pytest.fixture(autouse=True)
def _own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (".", "c++", "rope+gated"):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "mine.py").write_text(CODE)


def chosen(line):
    return Settings.parse(compose(line.split())).attention


def loaded(line, **own):
    section = chosen(line)
    return load_attention(section.name, section.fn, section.arguments, **own)


@pytest.mark.parametrize(
    ("line", "members", "title"),
    [
        ("rope+gated", "rope gated", "rope+gated"),
        ("qk_norm+reference_upcast", "qk_norm reference", "qk_norm+reference+upcast"),
        ("mine.py:Tempered+gated", "mine.py:Tempered gated", "mine.py:Tempered+gated"),
        ("mine.py:Tempered attention.gated=true", "mine.py:Tempered", "Tempered+gated"),
        ("rope+c++/mine.py:Tempered+sdpa", "rope c++/mine.py:Tempered sdpa", "rope+mine.py:Tempered+sdpa"),
        ("rope+gated/mine.py:plain", "rope+gated/mine.py:plain", "plain"),
        ("pkg.a.B+pkg.c:d", "pkg.a.B pkg.c:d", "pkg.a.B+pkg.c:d"),
    ],
)
def test_a_choice_has_its_members_and_a_title_of_its_own(line, members, title):
    section = chosen(f"attention={line}")
    assert section.members == [os.path.abspath(name) if ".py:" in name else name for name in members.split()]
    assert section.title == title
    assert Settings.parse({"attention": section.plain()}).attention == section


def test_a_yaml_file_chooses_a_stack():
    Path("experiment").mkdir()
    Path("experiment/a.yaml").write_text("defaults:\n  - override /attention: rope+mine.py:plain\n")
    Path("experiment/b.yaml").write_text("attention:\n  name: rope+window\n  size: 5\n")
    titles = [chosen(f"--config-dir=. experiment={name}").title for name in "ab"]
    assert titles == ["rope+mine.py:plain", "rope+window+size=5"]


def test_an_option_goes_to_each_member_that_names_it():
    outer = loaded("attention=rope+mine.py:Tempered+window+masked_safe attention.size=5").backend
    inner = (middle := outer.keywords["inner"]).keywords["inner"]
    assert (outer.func, [*outer.keywords], middle.keywords["size"]) == (variants.Rope, ["inner"], 5)
    assert (inner.func, inner.keywords) == (variants.Window, {"size": 5, "inner": masked_safe})
    flex = loaded("attention=rope+flex attention.score_mod=mine.py:halved").backend.keywords["inner"]
    assert flex.keywords["score_mod"](4, 0, 0, 0, 0) == 2


def test_given_code_stands_in_for_an_address_and_a_name_runs_none():
    assert loaded("attention=rope+gone.py:f", own=[masked_safe]).backend.keywords == {"inner": masked_safe}
    with pytest.raises(VitmaskError, match="1 member"):
        loaded("attention=rope+gone.py:f", own=[])
    with pytest.raises(VitmaskError, match="no built-in"):
        load_attention("rope+mine.py:plain", None, {})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("attention=rope+gatd", "Did you mean gated"),
        ("attention=ropee+mine.py:plain", "Did you mean rope"),
        ("attention=sigmoid+rope", "sigmoid cannot wrap rope"),
        ("attention=mine.py:plain+rope", r"__init__\(self, site, inner\)"),
        ("attention=rope+stock", "stock cannot be part of a stack"),
        ("attention=rope+gated attention.size=5", r"No member of rope\+gated takes attention.size"),
        ("attention=gated attention.inner=sdpa", r"gated\+sdpa"),
        ("attention.name=rope+mine.py:plain", "only built-in backends"),
        ("attention=stock attention.kernel=math", "attention.kernel would be ignored"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(VitmaskError, match=message):
        loaded(line)


def test_stock_swaps_nothing_and_bears_the_keys_of_a_sweep_over_variants():
    stock = loaded("attention=stock attention.variant=true attention.reference=gone.py:f attention.sites=[0]")
    assert (stock.is_stock, stock.variant, stock.put_into(torch.nn.Linear(1, 1))) == (True, False, [])


def test_a_stack_with_own_code_resumes_only_unedited_and_is_asked_for_again(tmp_path, capfd):
    Path("last.py").write_text(CODE)
    stack = "attention=mine.py:Tempered+gated+last.py:plain"
    run = interrupted(tmp_path / "run", 2, stack, *TINY)
    assert checkpoint(run)["vitmask"]["progress"] == [2, 4]
    for file, old, new in (("mine.py", "query /", "query *"), ("last.py", "mask = attn_mask", "mask = None")):
        Path(file).write_text(CODE.replace(old, new))
        assert main(["resume", str(run)]) == 1
        assert "has changed" in capfd.readouterr().err
        Path(file).write_text(CODE)
    assert_same_run(resumed(run), train(tmp_path / "whole", stack, *TINY))
    for command in (["eval", f"model.weights={run}"], ["train", f"from_run={run}"]):
        assert main(command) == 1
        asked = f"attention={tmp_path}/mine.py:Tempered+gated+{tmp_path}/last.py:plain"
        assert asked in capfd.readouterr().err


@pytest.mark.parametrize("parallel", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sweep_holds_a_stack_and_its_weights_bring_it_along(parallel, tmp_path, monkeypatch):
    if parallel == 1:
        monkeypatch.setattr("vitmask.cli.train.compare", lambda folders: None)
    elif usable_cores() < 2:
        pytest.skip("needs two cores")
    choices = "attention=sdpa,rope+value_residual" + ",rope+c++/mine.py:plain" * (parallel > 1)
    sweep = train(tmp_path / "sweep", "-m", choices, f"sweep.parallel={parallel}", *TINY)
    if parallel > 1:
        assert len(json.loads((sweep / "comparison.json").read_text())["backends"]) == 3
    run, brief = sweep / "rope+value_residual-seed0", ["trainer.limit_val_batches=1", "data.batch_size=12"]
    assert main(["eval", f"model.weights={run}", "logger=none", *brief, "hydra.run.dir=scored"]) == 0
    assert record(tmp_path / "scored")["result"] == pytest.approx(record(run)["result"], rel=1e-5)
    assert main(["train", f"from_run={run}", "trainer.max_steps=5", "hydra.run.dir=next"]) == 0
    assert {record(tmp_path / name)["backend"] for name in ("scored", "next")} == {"rope+value_residual"}


@pytest.mark.slow
def test_check_takes_a_stack():
    assert main(["check", "attention=qk_norm+mine.py:Tempered+window", "trainer.accelerator=cpu"]) == 0


@pytest.mark.slow
def test_freezing_other_parameters_makes_another_run_with_another_optimiser(tmp_path, capfd):
    run = train(tmp_path / "run", "model.freeze=[blocks.0.*]", *TINY)
    assert main(train_command(run, "model.freeze=[blocks.1.*]", *TINY)) == 1
    assert "model.freeze was" in capfd.readouterr().err
    onward = [f"from_run={run}", "model.freeze=blocks.1.*", "trainer.max_steps=5", "hydra.run.dir=next"]
    assert main(["train", *onward]) == 0
    assert "no momentum" in capfd.readouterr().err


def test_qk_norm_goes_around_a_backend_that_splits_its_heads(tmp_path, capfd):
    odd = [*TINY[2:], "model.embed_dim=24", "model.num_heads=3", "model.depth=1", "trainer.max_steps=1"]
    train(tmp_path / "inside", "attention=differential+qk_norm", *odd, expect=1)
    assert "qk_norm+differential" in capfd.readouterr().err
    train(tmp_path / "around", "attention=qk_norm+differential", *odd)
