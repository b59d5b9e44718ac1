"""Each mistake on a command line gets one line with its remedy."""

import subprocess
import sys

import pytest

from tests.commands import custom
from vitmask.cli.main import main
from vitmask.errors import ConfigError
from vitmask.settings import Settings
from vitmask.settings.keys import DEFAULTS
from vitmask.settings.validation import Section

SABOTEURS = "tests/training/saboteurs.py"


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("train attention=refrence", "Did you mean reference?"),
        ("train -m attention=sdpa,maskedsafe", "Did you mean masked_safe?"),
        ("train attention=sdpa,reference", "Add -m"),
        ("train attention=[a.py:Rope,gated]", "leave out the brackets and add -m"),
        ("train attention=a.py:Rope,gated", "attention=a.py:Rope,gated lists several values"),
        ("train attention=a.py", "path/file.py:name"),
        ("train attention reference", "KEY=VALUE"),
        ("train --multi seed=1", "no option --multi"),
        ("train --cfg all-of-it", "--hydra-help"),
        ("train --experimental-rerun=config.pickle", "vitmask resume"),
        ("train experiment=null", "must be a string"),
        ("train seed=${nowhere}", "'nowhere' not found"),
        ("train sweep.parallel=2", "Add -m"),
        ("train -m sweep.parallel=0", "sweep.parallel=0 is not valid"),
        ("train trainer.max_step=3", "Did you mean trainer.max_steps"),
        ("train +trainer.batch_size=3", "Did you mean data.batch_size"),
        ("train model.wieghts=a", "Did you mean model.weights"),
        ("train input=native model.dept=2", "no config key model.dept"),
        ("train optim.lrr=1", "Did you mean optim.lr"),
        ("train seed=one", "seed=one is not valid"),
        ("train model.embed_dim=65536 model.depth=64", "GB of weights"),
        ("train model.img_size=4096 model.patch_size=4", "1,048,576 patches"),
        ("train model.img_size=2048 model.patch_size=64 data.batch_size=1000000", "Lower data.batch_size"),
        ("train -m seed=range(1000000000) optim.lr=1,2", "2,000,000,000 jobs"),
        ("train seed=[0", "Cannot read seed=[0"),
        ("train trainer.devices=7", "multiple of 7, such as 119 or 126"),
        ("train trainer.num_nodes=2", "torchrun or srun"),
        ("train trainer.accelerator=gpu", "trainer.accelerator=cpu"),
        ("train attention.upcast=true", "Remove that key"),
        ("train attention=custom attention.fn=nowhere.py:f trainer.devices=2", "no file"),
        ("train attention=custom attention.fn=math.sqr", "closest functions"),
        ("train model.name=vit_smal_patch16_224", "Did you mean vit_small_patch16_224"),
        ("train model.name=resnet18", "none of its modules calls"),
        ("train model.name=beit_base_patch16_224 model.depth=1 input=native", "Choose a vit_"),
        ("train optim.name=adamww", "Did you mean adamw"),
        ("train optim.name=adahessian", "attention=reference"),
        ("train augment.rand_augment=rand-x3", "rand-m9"),
        ("train model.weights=missing.pt", "no file missing.pt"),
        ("train trainer.strategy._target_=a.FSDPStrategy", "whole model on every rank"),
        ("train trainer.gradient_clip_val=1", "Set optim.clip_norm"),
        ("train data.batchsize=3", "Did you mean data.batch_size"),
        ("train callbacks.early_stopping.patience=1", "Add callbacks=early_stopping"),
        ("train callbacks._target_=a.B", "callbacks.NAME._target_"),
        ("train callbacks.a._target_=collections.Counter", "Derive it from lightning.Callback"),
        ("train callbacks.a._target_=lightning.pytorch.callbacks.BatchSizeFinder", "cannot be honoured"),
        ("train logger._target_=nowhere.py:Mine", "no file"),
        ("train logger=csv logger.prefix=a", "go under logger.NAME"),
        ("train model._target_=builtins.dict", "torch.nn.Module"),
        ("train data._target_=builtins.dict", "Return two Datasets"),
        ("train --config-dir nowhere", "no folder"),
        ("train from_run=.", "has no run.json"),
        ("export . out", "has no run.json"),
        ("eval", "Set model.weights"),
        ("check attention=nope", "The choices are"),
        ("check attention=sdpa,gated", "one value for attention"),
        ("check -m", "no option --multirun"),
        ("resume .", "has no run.json"),
        ("compare .", "no run.json"),
        ("pack nowhere packed", "no folder"),
        ("dashboard", "wandb login"),
    ],
)
def test_a_mistake_gets_its_remedy_and_leaves_nothing(command, remedy, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert main(command.split()) == 1
    message = capfd.readouterr().err
    assert remedy in message
    assert len(message.splitlines()) == 1
    assert not [path for path in tmp_path.rglob("*") if path.name != "outputs"]


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"data": {"workers": 10000}}, "at most 512"),
        ({"model": {"num_heads": 0}}, "a whole number from 1 to 1,024"),
        ({"trainer": {"precision": 8}}, "bf16-mixed"),
        ({"data": {"name": "imagenet"}}, "data.root=PATH"),
        ({"data": {"name": "imagenet", "root": "nowhere"}}, "no folder"),
        ({"data": {"root": "."}}, "add data=imagenet"),
        ({"data": {"val_split": "test"}}, "data=folder"),
        ({"input": {"mask_queries": True}}, "add input=native"),
        ({"attention": {"name": "custom"}}, "attention.fn="),
        ({"attention": {"fn": "a.b"}}, "add attention=custom"),
        ({"trainer": {"strategy": "fsdp"}}, "whole model on every rank"),
        ({"trainer": {"max_time": 5}}, "trainer.max_time=5 is not valid"),
        ({"trainer": {"val_check_interval": 1.5}}, "is not valid"),
        ({"checkpoint": {"monitor": "val/acc"}}, "val/top1"),
    ],
)
def test_wrong_settings_get_their_remedy(config, remedy):
    with pytest.raises(ConfigError, match=remedy) as raised:
        Settings.parse(config)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (["attention.kernel=cudnn"], "Pin another attention.kernel"),
        (custom(SABOTEURS, "wrong_shape"), "head and token axes are swapped"),
        ([*custom(SABOTEURS, "ignores_everything"), "input=native"], "Add `attn_mask` to its signature"),
    ],
)
def test_a_backend_that_cannot_serve_the_model_is_named(overrides, remedy, tmp_path, capfd):
    assert (
        main(["train", *overrides, "logger=none", "trainer.accelerator=cpu", f"hydra.run.dir={tmp_path}"])
        == 1
    )
    message = capfd.readouterr().err
    assert remedy in message
    assert "Traceback" not in message


def test_help_and_typos_import_nothing_heavy(tmp_path):
    script = """
import contextlib, sys
from vitmask.cli.main import main
for arguments in ("--help", "train --help", "eval -h", "check -h", "train attention=nope", "train seed=one"):
    with contextlib.suppress(SystemExit):
        main(arguments.split())
print(sorted(sys.modules.keys() & {"torch", "lightning", "wandb"}))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.count("usage: vitmask") == 4
    assert result.stderr.count("Error: ") == 2
    assert result.stdout.splitlines()[-1] == "[]"


def test_every_default_stands_in_the_yaml_file_and_only_there():
    settings = Settings.parse({})
    assert settings.plain() == DEFAULTS
    sections = [settings, *(value for _, value in settings if isinstance(value, Section))]
    assert all(field.is_required() for section in sections for field in type(section).model_fields.values())


@pytest.mark.parametrize(
    ("overrides", "code"),
    [
        pytest.param(["attention=reference"], 0, marks=pytest.mark.slow),
        (["attention=reference", "strict=true"], 1),
        pytest.param(custom("examples/sigmoid_attention.py", "sigmoid_attention"), 1, marks=pytest.mark.slow),
        (
            [
                *custom("examples/softcap_attention.py", "softcap_attention"),
                "attention.cap=2",
                "--variant",
                "model.depth=1",
            ],
            0,
        ),
    ],
)
def test_check_exits_with_its_verdict(overrides, code, capfd):
    assert main(["check", *overrides]) == code
    assert ("NOT OK" in capfd.readouterr().out) == bool(code)
