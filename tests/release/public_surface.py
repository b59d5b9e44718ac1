"""A program written against the release. It uses all that its docs and `__init__` files offered.

Run it in an empty folder. It passes with the release itself, and must pass with every later one.
"""

import csv
import functools
import json
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

import vitmask
from vitmask import check_attention, gradient_report, masked_softmax, swap_attention
from vitmask.attention import Backend, attention_sites, masked_safe, reference, sdpa
from vitmask.cli.main import main
from vitmask.errors import AttentionError, VitmaskError
from vitmask.numerics import CheckReport, Finding, Grade, GradientReport

FIXTURES = Path(__file__).with_name("fixtures")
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
    assert {"check_attention", "gradient_report", "masked_softmax", "swap_attention"} <= set(vitmask.__all__)
    query, key, value = torch.randn(3, 2, 2, 5, 8)
    mask = torch.ones(5, 5, dtype=torch.bool).tril()
    options = {"attn_mask": mask, "dropout_p": 0.0, "is_causal": False, "scale": 0.3, "enable_gqa": False}
    expected = F.scaled_dot_product_attention(query, key, value, **options)
    backends: list[Backend] = [sdpa, reference, masked_safe]
    backends += [functools.partial(sdpa, kernel="math"), functools.partial(reference, upcast=True)]
    for backend in backends:
        torch.testing.assert_close(backend(query=query, key=key, value=value, **options), expected)
    torch.testing.assert_close(
        masked_softmax(scores=query @ key.mT * 0.3, mask=mask, dim=-1) @ value, expected
    )

    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2)
    assert attention_sites(swap_attention(model=model, fn=reference, sites=["blocks.1.attn"])) == [
        "blocks.1.attn"
    ]
    assert attention_sites(model=swap_attention(model, masked_safe)) == ["blocks.0.attn", "blocks.1.attn"]
    model(torch.randn(2, 3, 32, 32)).square().mean().backward()
    gradients = gradient_report(model=model)
    assert isinstance(gradients, GradientReport)
    assert (gradients.ok, gradients.missing, gradients.zero, gradients.non_finite) == (True, [], [], [])
    assert str(len(gradients.healthy)) in str(gradients)
    try:
        swap_attention(torch.nn.Linear(1, 1), sdpa)
    except AttentionError as error:
        refusal = error
    assert isinstance(refusal, VitmaskError)

    report = check_attention(fn=reference, device="cpu", variant=True, strict=False)
    assert isinstance(report, CheckReport)
    assert (report.ok, bool(report), report.strict) == (True, True, False)
    assert (report.backend, report.device) == ("reference", "cpu")
    assert isinstance(finding := report["fully masked rows"], Finding)
    assert finding in report.findings
    assert finding in report.graded(Grade.WARN)
    assert finding.name in report.table(width=100)
    assert {"pass", "warn", "fail", "not supported", "skipped"} <= set(Grade)


def run(command):
    assert main(command.split()) == 0, command


def commands():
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
    run(f"eval model.weights=run model.use_ema=true {data} attention=masked_safe hydra.run.dir=scored")
    with Path("scored/predictions.csv").open() as file:
        assert next(csv.reader(file)) == ["file", "label", "prediction", "confidence"]

    small = f"{data} model=vit_micro model.depth=1 data.batch_size=4 trainer.max_steps=2 logger=none"
    run(f"train -m attention=sdpa,control {small} hydra.sweep.dir=sweep")
    run("compare sweep --baseline control --margin 1 --out verdict")
    verdict = json.loads(Path("verdict/comparison.json").read_text())
    assert {"format", "baseline", "margin", "error_rate", "left_out", "notes"} <= set(verdict)
    keys = "numerics outcome decided_by top1_difference val_loss_difference seeds seeds_needed runs"
    keys += " top1 val_loss largest_loss_gap images_per_second peak_memory_mb"
    assert set(keys.split()) <= set(verdict["backends"]["sdpa"])

    run("check attention=sdpa attention.kernel=math variant=true strict=false trainer.accelerator=cpu")
    run("dashboard --project p --entity e --dry-run")
    for group, options in CHOICES.items():
        for option in options.split():
            run(f"train {group}={option} --cfg job")


if __name__ == "__main__":
    library()
    commands()
