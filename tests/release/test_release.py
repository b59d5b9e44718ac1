"""What each release wrote, and what was written against it, still works. make_fixtures.py made the files."""

import json
import shutil

import pytest
import timm
import torch

from tests.commands import checkpoint, record, rows
from tests.release import public_surface
from tests.release.make_fixtures import FIXTURES, PLACEHOLDER, RELEASES, TINY, watched_loop
from vitmask.cli.main import main
from vitmask.comparison.report import as_json
from vitmask.comparison.verdicts import compare
from vitmask.models.checkpoint import read_checkpoint

ON_CPU = "trainer.accelerator=cpu"
each_release = pytest.mark.parametrize("release", RELEASES)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def files(release, tmp_path, monkeypatch):
    """The working directory: a copy of a release's files, as if it had written them there."""
    folder = shutil.copytree(FIXTURES / release, tmp_path / "files")
    for file in folder.rglob("run.json"):
        file.write_text(file.read_text().replace(PLACEHOLDER, str(folder)))
    monkeypatch.chdir(folder)
    return folder


def backends(*folders):
    return as_json(compare(list(folders)))["backends"]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def command_of(run, *overrides):
    """The command that made a run, with other values for some keys."""
    keys = {override.partition("=")[0] for override in overrides}
    return [*(part for part in record(run)["command"][1:] if part.partition("=")[0] not in keys), *overrides]


@each_release
def test_runs_compare_as_they_did_and_reading_changes_no_file(files):
    before = contents(files)
    now = backends(files / "sweep")
    for name, then in json.loads((files / "sweep" / "comparison.json").read_text())["backends"].items():
        for key in then.keys() - {"summary", "runs", "decided_by", "top1_difference", "val_loss_difference"}:
            assert now[name][key] == then[key]
        wording = {"explanation": now[name]["decided_by"]["explanation"]}
        assert now[name]["decided_by"] == {"judged_against": "softmax"} | then["decided_by"] | wording
        for key in ("top1_difference", "val_loss_difference"):
            assert now[name][key]["mean"] == then[key]["mean"] if then[key] else now[name][key] is None
    assert "detached" not in now or "a path is detached" in now["detached"]["summary"]
    assert backends(files / "diverged")["reference"]["summary"].endswith(
        "step 1, in blocks.0.attn. Use attention=masked_safe, which gives zeros there, or "
        "vitmask.masked_softmax in your code."
    )
    found = as_json(compare([files / "custom", files / "eval"]))
    assert found["backends"]["tempered+temperature=0.5"]["answer"] == "bug"
    assert {run["kind"] for run in found["left_out"]} == {"unfinished", "evaluation"}
    assert contents(files) == before


@pytest.mark.parametrize(
    ("release", "name", "how"),
    [
        ("fee0a9f", "stopped", "resume"),
        ("fee0a9f", "custom", "its command"),
        ("d6fe91a", "stopped", "its command"),
        ("d6fe91a", "custom", "resume"),
        slow("fee0a9f", "stopped", "its command"),
        slow("fee0a9f", "custom", "resume"),
        slow("d6fe91a", "stopped", "resume"),
        slow("d6fe91a", "custom", "its command"),
    ],
)
def test_a_stopped_run_goes_on_and_ends_in_todays_format(release, name, how, files, capfd):
    before, logged, answers = record(run := files / name), rows(run), backends(run)
    faster = [ON_CPU, "trainer.val_check_interval=60", "trainer.accumulate_grad_batches=1"]
    assert main(["resume", name, *faster] if how == "resume" else command_of(run, *faster)) == 0
    assert [record(run)[key] for key in ("format", "status", "id")] == [2, "finished", before["id"]]
    assert "no momentum" not in capfd.readouterr().err
    assert rows(run)[: len(logged)] == logged
    assert [row["step"] for row in rows(run, "train/loss")] == list(range(1, 61))
    assert {int(state["step"]) for state in checkpoint(run)["optimizer"]["state"].values()} == {60}
    first, *_, last = (row["sites"]["blocks.0.attn"] for row in rows(run, file="probes.jsonl"))
    assert first.keys() == last.keys() - {"cause"}  # which a probe has only where it finds one
    assert [(backend, found["answer"]) for backend, found in backends(run).items()] == [
        (backend, found["answer"]) for backend, found in answers.items()
    ]
    if (release, name) == ("d6fe91a", "stopped"):
        assert [row["counted"] for row in rows(run, "counted")] == list(range(1, 61))
        # Its gate took no weight decay then, so it takes none now, nor in a run that goes on from here.
        assert record(run)["backend_version"] == "0.2"
        onward = ["trainer.max_steps=61", "trainer.limit_val_batches=1", "callbacks=none", ON_CPU]
        assert main(["train", f"from_run={name}", *onward, "hydra.run.dir=next"]) == 0
        old, new = (checkpoint(folder)["optimizer"] for folder in (FIXTURES / release / name, files / "next"))
        assert [group["params"] for group in new["param_groups"]] == [
            group["params"] for group in old["param_groups"]
        ]
        assert {int(state["step"]) for state in new["state"].values()} == {61}


@pytest.mark.parametrize("release", ["d6fe91a"])
def test_differential_keeps_the_heads_that_it_had_and_is_not_todays(files, capfd):
    old, its_images = "differential+halve_heads=False", "data.sample_val_images=1000"
    brief = [ON_CPU, "trainer.limit_val_batches=2", its_images]
    shutil.copy((run := files / "differential") / "checkpoints" / "last.ckpt", "alone.ckpt")
    assert read_checkpoint(files / "alone.ckpt")["vitmask"]["progress"] == [4, 4]
    scoring = ["model.weights=alone.ckpt", "data.batch_size=12", "logger=none", *brief]
    assert main(["eval", *scoring, "hydra.run.dir=scored"]) == 0
    assert record(files / "scored")["backend"] == old
    assert record(files / "scored")["result"] == pytest.approx(record(run)["result"], rel=1e-6)

    assert main(command_of(run, ON_CPU)) == 1
    assert "attention.halve_heads was False" in capfd.readouterr().err
    assert main(command_of(run, ON_CPU, its_images, "hydra.run.dir=new")) == 0
    assert backends(run, files / "new").keys() == {old, "differential"}

    (run / "run.json").write_text(json.dumps(record(run) | {"status": "interrupted"}))
    assert main(["resume", "differential", ON_CPU]) == 0
    assert (record(run)["backend"], record(run)["command"][-1]) == (old, "attention.halve_heads=false")
    assert record(run)["result"] == pytest.approx(record(files / "scored")["result"], rel=1e-6)


@pytest.mark.parametrize("release", ["d6fe91a"])
def test_a_run_whose_model_took_freeze_never_resumes_as_another(files, capfd):
    stored = record(run := files / "custom")
    for model in (stored["model"], stored["config"]["model"]):
        model["freeze"] = True
    (run / "run.json").write_text(json.dumps(stored))
    assert backends(run)
    assert main(["resume", "custom"]) == 1
    assert "Rename the argument to own_freeze" in capfd.readouterr().err


@each_release
def test_an_edit_to_the_function_of_a_stopped_run_is_refused(files, capfd):
    source, before = files / "my_attention.py", contents(files / "custom")
    source.write_text(source.read_text().replace("-0.5", "-0.25"))
    assert main(["resume", "custom"]) == 1
    assert "the code of" in capfd.readouterr().err
    assert contents(files / "custom") == before


@each_release
def test_a_run_whose_function_took_variant_compares_and_never_resumes_as_another(files, capfd):
    before = contents(run := files / "captured")
    assert backends(run)["flavoured+own_variant"]["answer"] == "bug"
    for command in (["resume", "captured"], command_of(run, ON_CPU)):
        assert main(command) == 1
        assert "Rename the argument to own_variant" in capfd.readouterr().err
    assert contents(run) == before


@pytest.mark.parametrize("release", ["fee0a9f", slow("d6fe91a")])
def test_such_a_run_goes_on_as_the_refusal_says(files):
    source = files / "more_attention.py"
    source.write_text(source.read_text().replace("variant", "own_variant"))
    step = checkpoint(files / "captured")["step"]
    overrides = [
        f"attention.fn={source}:flavoured",
        f"trainer.max_steps={step + 1}",
        "trainer.limit_val_batches=1",
    ]
    assert main(["train", "from_run=captured", *overrides, ON_CPU, "hydra.run.dir=next"]) == 0
    assert backends(files / "next")["flavoured+own_variant"]["answer"] == "bug"  # so it got its argument


@pytest.mark.parametrize("release", [slow("fee0a9f"), "d6fe91a"])
def test_a_sweep_takes_more_seeds(release, files):
    more = ["attention=sdpa,reference", "seed=1,2", "hydra.sweep.dir=sweep", ON_CPU]
    assert main([*command_of(files / "sweep" / "sdpa-seed0", *more), "-m"]) == 0
    found = json.loads((files / "sweep" / "comparison.json").read_text())
    assert (found["backends"]["reference"]["seeds"], found["backends"]["reference"]["answer"]) == (
        [0, 1, 2],
        "luck",
    )
    assert found["look"] == {"fee0a9f": 1, "d6fe91a": 2}[release]  # the first release counted no looks


@pytest.mark.parametrize("release", ["fee0a9f", slow("d6fe91a")])
def test_a_new_seed_of_ones_own_attention_joins_the_old_ones(files):
    assert (
        main(command_of(files / "custom", "seed=1", "trainer.fast_dev_run=1", ON_CPU, "hydra.run.dir=new"))
        == 0
    )
    assert {found["backend"] for found in backends(files / "custom", files / "new").values()} == {
        "tempered+temperature=0.5"
    }


@each_release
def test_a_checkpoint_scores_exports_and_starts_a_new_run(files):
    before = contents(run := files / "sweep" / "sdpa-seed0")
    evaluation = contents(files / "eval")
    assert main(["eval", f"model.weights={run}", ON_CPU, "hydra.run.dir=eval"]) == 1
    assert contents(files / "eval") == evaluation
    assert main(["eval", f"model.weights={run}", ON_CPU, "hydra.run.dir=again"]) == 0
    assert record(files / "again")["result"] == pytest.approx(record(run)["result"], rel=1e-5)
    assert main(["export", str(run), "exported"]) == 0
    exported = timm.create_model("local-dir:exported", pretrained=True)
    torch.testing.assert_close(exported.state_dict(), checkpoint(run)["state_dict"], rtol=0, atol=0)
    overrides = ["trainer.max_steps=6", "trainer.limit_val_batches=1", ON_CPU, "hydra.run.dir=next"]
    assert main(["train", f"from_run={run}", *overrides]) == 0
    assert [row["step"] for row in rows(files / "next", "train/loss")] == [5, 6]
    assert contents(run) == before


@each_release
def test_a_pack_trains(files):
    data = ["data=imagenet", "data.root=pack", "model=vit_micro", "trainer.max_steps=1"]
    assert main(["train", *TINY, *data, ON_CPU, "hydra.run.dir=run"]) == 0
    assert record(files / "run")["data"]["classes"] == 3


@pytest.mark.parametrize("release", ["d6fe91a"])
def test_watched_runs_compare_with_one_that_is_watched_again(files):
    assert backends(files / "watched")["mine"]["answer"] == "luck"
    watched_loop(run := files / "watched" / "stock-0", resume=True)
    assert (record(run)["format"], record(files / "watched" / "mine-0")["format"]) == (2, 1)
    assert {name: found["answer"] for name, found in backends(files / "watched").items()} == {
        "stock": "baseline",
        "mine": "luck",
    }


@pytest.mark.parametrize("part", ["library", "training", slow("commands")])
def test_a_program_written_against_the_docs(part, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    getattr(public_surface, part)()
    assert "Error" not in capfd.readouterr().err
