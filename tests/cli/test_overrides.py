"""What is typed reaches the jobs as it was meant. Nothing trains here: a stand-in takes each job."""

import shlex
from types import SimpleNamespace

import pytest
import yaml

from vitmask.cli.main import main


@pytest.fixture
def jobs_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jobs = []

    def launch(kind, settings, path, command, **options):
        jobs.append(SimpleNamespace(config=settings.plain(), path=path, command=command))

    def run(*arguments):
        jobs.clear()
        assert main(arguments) == 0
        return list(jobs)

    monkeypatch.setattr("vitmask.cli.launch.launch", launch)
    return run


@pytest.mark.parametrize("text", ["é, (x)=[y] z", "it's a\\b\\", "007", "a#b:c@d"])
def test_paths_and_names_need_no_quotes(text, jobs_of, tmp_path):
    (tmp_path / text).mkdir()
    (job,) = jobs_of(
        "train", "data=folder", f"data.root={text}", f"logger.group={text}", f"hydra.run.dir={text}/run"
    )
    assert job.config["data"]["root"] == str(job.path.absolute().parent) == str(tmp_path / text)
    assert job.config["logger"]["group"] == text


def test_a_sweep_mixes_names_and_addresses_and_each_job_can_be_typed_again(jobs_of, tmp_path):
    for choices in (["gated", "../a b.py:F", "pkg.module.G"], ["gated", "é (1)/a.py:F"]):
        jobs = jobs_of("train", "-m", f"attention={','.join(choices)}", "attention.cap=2", "logger.group=a b")
        assert [job.config["attention"]["name"] for job in jobs[:2]] == ["gated", "custom"]
        assert [job.command[2] for job in jobs] == [f"attention={choice}" for choice in choices]
        assert jobs[1].command[3:] == ["attention.cap=2", "logger.group=a b"]
        assert jobs_of(*jobs[1].command[1:])[0].config == jobs[1].config
    assert jobs[1].config["attention"]["fn"] == str(tmp_path / "é (1)/a.py:F")


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ("attention=reference attention.upcast=false,true", ["reference-seed0", "reference+upcast-seed0"]),
        (
            "seed=range(3,4) optim.lr=choice(1e-3) augment=glob(n*)",
            ["sdpa-seed3_optim.lr=0.001_augment=none"],
        ),
        (
            "attention=a.py:f,b/a.py:f",
            ["f-seed0_attention.fn=a.py-f-b087c3", "f-seed0_attention.fn=b-a.py-f-b709c6"],
        ),
        (
            "attention=flex attention.score_mod=a.py:f,null",
            ["flex+score_mod=f-seed0_attention.score_mod=-a.py-f--4578a1", "flex-seed0"],
        ),
    ],
)
def test_jobs_keep_the_directories_by_which_a_stored_sweep_is_continued(overrides, names, jobs_of):
    assert [job.path.name for job in jobs_of("train", "-m", *shlex.split(overrides))] == names


def test_an_experiment_is_a_sweep_without_the_flag(jobs_of):
    jobs = jobs_of("train", "experiment=bf16_question", "attention=sdpa,gated", "seed=5")
    assert [job.path.name for job in jobs] == ["sdpa-seed5", "gated-seed5"]
    assert {job.config["logger"]["group"] for job in jobs} == {jobs[0].path.parent.name}


def test_eval_sweeps_too(jobs_of):
    jobs = jobs_of("eval", "-m", "model.weights=a/b,c/d")
    assert [job.command[1:3] for job in jobs] == [
        ["eval", "model.weights=a/b"],
        ["eval", "model.weights=c/d"],
    ]


def test_a_logger_named_by_target_replaces_wandb_unless_both_are_asked_for(jobs_of):
    assert jobs_of("train", "logger._target_=a.B")[0].config["logger"]["name"] == "none"
    assert jobs_of("train", "logger=wandb", "logger._target_=a.B")[0].config["logger"]["name"] == "wandb"


def test_hydras_flags_show_and_run_nothing(jobs_of, capfd):
    assert not jobs_of("train", "attention=a.py:F", "--cfg", "job", "model.depth=3")
    shown = yaml.safe_load(capfd.readouterr().out)
    assert (shown["attention"]["fn"], shown["model"]["depth"]) == ("a.py:F", 3)


def test_hydras_callbacks_see_a_single_run(jobs_of, tmp_path):
    callback = "+hydra.callbacks.keep._target_=hydra.experimental.callbacks.PickleJobInfoCallback"
    jobs_of("train", callback, "hydra.output_subdir=.hydra", "hydra.run.dir=run")
    assert (tmp_path / "run" / ".hydra" / "job_return.pickle").exists()
