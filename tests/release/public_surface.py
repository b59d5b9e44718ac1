"""A program written against the docs of the releases. It uses only names, keys and files that they show.

Run it in an empty folder. It passes with the latest release, and must pass with every later one.
"""

import csv
import functools
import importlib
import inspect
import json
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

from vitmask import check_attention, gradient_report, masked_softmax, swap_attention
from vitmask.attention import attention_sites, reference, sdpa
from vitmask.cli.main import main  # the `vitmask` command, without a process for each call
from vitmask.numerics import Grade

FIXTURES = Path(__file__).resolve().with_name("fixtures") / "fee0a9f"
SDPA = "query key value attn_mask dropout_p is_causal scale enable_gqa"
# Each name of docs/api.md, with the arguments that it shows.
NAMES = {
    "vitmask": {
        "swap_attention": "model fn sites variant reference grid prefix_tokens",
        "check_attention": "fn device variant strict reference site",
        "masked_softmax": "scores mask dim",
        "gradient_report": "model",
        "diff_models": "stock mine images init",
        "watch": "model directory name seed config probe_every stop_on_nan resume",
        **dict.fromkeys(["Site", "Context"], ""),
    },
    "vitmask.attention": {
        "sdpa": f"{SDPA} kernel",
        "reference": f"{SDPA} upcast",
        "masked_safe": SDPA,
        "flex": "query key value score_mod mask_mod",
        "attention_scores": "query key scale",
        "mask_as_bias": "attn_mask",
        "attention_sites": "model",
        **dict.fromkeys(["Backend", "Site", "Context"], ""),
    },
    "vitmask.attention.variants": dict.fromkeys(
        ["Differential", "Gated", "Sinks", "RelativeBias", "Window", "Sigmoid", "Softcap", "Linear"], ""
    ),
    "vitmask.numerics": dict.fromkeys(["CheckReport", "Finding", "Grade", "GradientReport"], ""),
    "vitmask.training": {
        "ViTClassifier": "model label_smoothing seed compile mask_queries",
        "ImageDataModule": "source image_size batch_size augment seed",
        "Watch": "directory accuracy",
    },
    "vitmask.errors": dict.fromkeys(
        [
            "VitmaskError",
            "ConfigError",
            "AttentionError",
            "DataError",
            "WeightsError",
            "RunError",
            "NonFiniteError",
        ],
        "",
    ),
}
EVERY_KEY = f"""
    seed=1 attention=custom attention.fn={FIXTURES}/my_attention.py:tempered attention.label=mine
    attention.temperature=0.5 model=vit_micro model.name=vit_micro model.depth=1 model.follow_weights=false
    model.use_ema=false model.new_head=false model.num_classes=3 model.positions=sincos model.init=big_vision
    model.pre_logits=true model.norm_eps=1e-5 model.grad_checkpointing=true model.drop_path_rate=0.1
    data=imagenet data.root=pack data.batch_size=4 data.workers=1 data.crop_pct=0.9
    data.interpolation=bilinear
    data.mean=[0.4,0.4,0.4] data.std=[0.2,0.2,0.2] data.max_pixels=100000 data.max_unreadable=0.1
    input=native input.mask_queries=true input.max_patches=20 augment=crop_flip augment.min_crop_area=0.5
    augment.flip=0.5 augment.erase=0.1 augment.rand_augment=rand-m9-mstd0.5-inc1 augment.mixup=0.2
    augment.cutmix=1 augment.label_smoothing=0.1 augment.repeats=2 optim=adamw optim.name=adamw optim.lr=1e-3
    optim.betas=[0.9,0.95] optim.min_lr=1e-5 optim.warmup_epochs=1 optim.warmup_steps=1 optim.weight_decay=0.1
    optim.clip_norm=null optim.layer_decay=0.9 optim.ema_decay=0.9 trainer=default trainer.accelerator=cpu
    trainer.devices=1 trainer.num_nodes=1 trainer.precision=32 trainer.tf32=false trainer.compile=false
    trainer.max_epochs=1 trainer.max_steps=3 trainer.accumulate_grad_batches=2 trainer.val_check_interval=2
    trainer.log_every_n_steps=2 checkpoint.every_n_steps=1 probes.enabled=true probes.every_n_steps=2
    logger=none logger.project=p logger.entity=e logger.group=g
"""
CHOICES = {
    "attention": "sdpa reference reference_upcast masked_safe control",
    "model": "vit_micro vit_tiny vit_small vit_base",
    "augment": "none crop_flip standard",
    "logger": "wandb none",
    "experiment": "vit_s16 deit_tiny deit_small deit_base finetune bf16_question",
}


def library():
    for module, names in NAMES.items():
        for name, arguments in names.items():
            found = getattr(importlib.import_module(module), name)
            assert not arguments or set(arguments.split()) <= set(inspect.signature(found).parameters), name

    query, key, value = torch.randn(3, 2, 2, 5, 8)
    mask = torch.ones(5, 5, dtype=torch.bool).tril()
    options = {"attn_mask": mask, "dropout_p": 0.0, "is_causal": False, "scale": 0.3, "enable_gqa": False}
    expected = F.scaled_dot_product_attention(query, key, value, **options)
    for backend in (functools.partial(sdpa, kernel="math"), functools.partial(reference, upcast=True)):
        torch.testing.assert_close(backend(query=query, key=key, value=value, **options), expected)
    torch.testing.assert_close(
        masked_softmax(scores=query @ key.mT * 0.3, mask=mask, dim=-1) @ value, expected
    )

    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2)
    assert attention_sites(swap_attention(model=model, fn=reference, sites=["blocks.1.attn"])) == [
        "blocks.1.attn"
    ]
    assert attention_sites(model=swap_attention(model, sdpa)) == ["blocks.0.attn", "blocks.1.attn"]
    model(torch.randn(2, 3, 32, 32)).square().mean().backward()
    gradients = gradient_report(model=model)
    assert (gradients.ok, gradients.missing, gradients.zero, gradients.non_finite) == (True, [], [], [])
    assert len(gradients.healthy) == len(list(model.parameters()))


def run(command):
    assert main(command.split()) == 0, command


def training():
    run(f"pack {FIXTURES}/pack pack --short-side 24 --shard-size 10 --workers 1 --max-pixels 100000")
    assert json.loads(Path("pack/vitmask-pack.json").read_text())["format"] >= 1
    run(f"train {EVERY_KEY} hydra.run.dir=run")
    run("resume run trainer.devices=1 logger=none")
    record = json.loads(Path("run/run.json").read_text())
    assert {"format", "status", "command", "config", "versions", "devices", "precision", "data"} <= set(
        record
    )
    assert {"sites", "kernel"} <= set(record["attention"])
    saved = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert {"format", "step", "state_dict", "optimizer", "state_dict_ema"} <= set(saved)
    for file, keys in {
        "metrics": "step train/loss train/lr train/grad_norm val/loss val/top1 val/top5 val/count "
        "val/ema_top1",
        "probes": "output_error gradient_error budget_used float32_budget_used max_score entropy",
        "speed": "speed/images_per_second speed/data_wait_share speed/peak_memory_mb",
    }.items():
        assert all(f'"{key}"' in Path(f"run/{file}.jsonl").read_text() for key in keys.split())

    data = "data=imagenet data.root=pack input=native"
    run(f"eval model.weights=run model.use_ema=true {data} attention=sdpa hydra.run.dir=scored")
    with Path("scored/predictions.csv").open() as file:
        assert next(csv.reader(file)) == ["file", "label", "prediction", "confidence"]


def commands():
    small = f"data=imagenet data.root={FIXTURES}/pack input=native model=vit_micro model.depth=1"
    small += " data.batch_size=4 trainer.max_steps=2 logger=none"
    run(f"train -m attention=sdpa,control {small} hydra.sweep.dir=sweep")
    run("compare sweep --baseline control --margin 1 --out verdict")
    verdict = json.loads(Path("verdict/comparison.json").read_text())
    assert {"format", "baseline", "margin", "error_rate", "left_out", "notes"} <= set(verdict)
    keys = "numerics outcome decided_by top1_difference val_loss_difference seeds seeds_needed runs"
    keys += " top1 val_loss largest_loss_gap images_per_second peak_memory_mb"
    assert set(keys.split()) <= set(verdict["backends"]["sdpa"])

    report = check_attention(fn=reference, device="cpu", variant=True, strict=False)
    assert (report.ok, report.strict) == (True, False)
    assert (finding := report["fully masked rows"]) in report.findings
    assert finding in report.graded(Grade.WARN)
    assert finding.detail
    assert finding.name in report.table(width=100)
    run("check attention=sdpa attention.kernel=math variant=true strict=false trainer.accelerator=cpu")
    run("dashboard --project p --entity e --dry-run")
    for group, options in CHOICES.items():
        for option in options.split():
            run(f"train {group}={option} --cfg job")


if __name__ == "__main__":
    library()
    training()
    commands()
