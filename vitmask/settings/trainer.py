"""The `trainer` section: the arguments of Lightning's Trainer that vitmask honours, and why not the rest."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from vitmask.settings.validation import MAX_DEVICES, MAX_EPOCHS, MAX_STEPS, OpenSection, PositiveSteps, Steps

_NO_SUCH_STAGE = (
    "vitmask has no test or predict stage. `vitmask eval data.val_split=test` scores a test split"
)
REFUSED = {
    "gradient_clip_val": "vitmask clips where it measures the gradient's norm. Set optim.clip_norm",
    "gradient_clip_algorithm": "vitmask clips by norm only. Set optim.clip_norm",
    "overfit_batches": "a step's images depend on the step. Train on a few with data.train_fraction",
    "enable_checkpointing": "a run always saves, so that it can resume. See the checkpoint keys",
    "default_root_dir": "Hydra chooses the directory. Set hydra.run.dir",
    "logger": "loggers have a group of their own. Set logger=tensorboard or logger._target_",
    "callbacks": "callbacks have a group of their own. Set callbacks.NAME._target_",
    "plugins": "vitmask sets the precision and the cluster itself, and records what ran",
    "barebones": "it turns off the logging and saving that a run directory needs",
    "inference_mode": "a NaN in validation is traced by running the batch again, outside inference mode",
    "use_distributed_sampler": "vitmask splits each batch itself, so that every image counts exactly once",
    "reload_dataloaders_every_n_epochs": "a step's images depend only on the seed and the step",
    "limit_test_batches": _NO_SUCH_STAGE,
    "limit_predict_batches": _NO_SUCH_STAGE,
    "enable_autolog_hparams": "every logger gets the run's config",
    "model_registry": "checkpoints stay in the run directory. `vitmask export` writes one to share",
    "_target_": "vitmask builds the Trainer, to resume exactly. ViTClassifier works under one of your own",
}


def _precision_name(value: object) -> str:
    return {"32-true": "32", "bf16": "bf16-mixed", "16": "16-mixed"}.get(str(value), str(value))


def _require_ddp(strategy: Any) -> Any:
    if strategy not in ("auto", "ddp", "ddp_find_unused_parameters_true"):
        raise ValueError(
            f"trainer.strategy={strategy} is not supported: probes, the NaN diagnosis and exact resuming "
            "need the whole model on every rank, in processes that vitmask starts. Leave it out, and "
            "trainer.devices=N runs DDP. To save memory, set trainer.accumulate_grad_batches or "
            "model.grad_checkpointing"
        )
    return strategy


def _whole_is_no_limit(limit: int | float) -> int | float | None:
    return None if isinstance(limit, float) and limit == 1 else limit


Precision = Annotated[
    Literal["auto", "32", "bf16-mixed", "bf16-if-native", "16-mixed"], BeforeValidator(_precision_name)
]
StepLimit = Annotated[PositiveSteps | None, BeforeValidator(lambda value: None if value == -1 else value)]
Count = Annotated[int, Field(gt=0, le=MAX_STEPS, strict=True)]
Devices = Annotated[int, Field(gt=0, le=MAX_DEVICES)]
DeviceList = Annotated[list[Annotated[int, Field(ge=0, lt=MAX_DEVICES)]], Field(min_length=1)]
Fraction = Annotated[float, Field(gt=0, le=1, strict=True)]
Limit = Annotated[Count | Fraction, AfterValidator(_whole_is_no_limit)]
Duration = Annotated[str, Field(pattern=r"^\d{1,8}:\d\d:\d\d:\d\d$")]
TimeUnit = Literal["weeks", "days", "hours", "minutes", "seconds", "milliseconds"]


class TrainerSettings(OpenSection):
    section = "trainer"

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: Devices | Literal[-1, "auto"] | DeviceList | None
    num_nodes: Annotated[int, Field(gt=0, le=65_536)] | None
    strategy: Annotated[str, BeforeValidator(_require_ddp)]
    precision: Precision
    tf32: bool
    compile: bool | str
    max_epochs: Annotated[float, Field(gt=0, le=MAX_EPOCHS)]
    max_steps: StepLimit
    accumulate_grad_batches: Annotated[int, Field(gt=0, le=2**20)]
    val_check_interval: Count | Fraction | None
    min_val_interval: Count
    log_every_n_steps: PositiveSteps | None
    check_val_every_n_epoch: Annotated[int, Field(gt=0, le=MAX_EPOCHS)] | None
    limit_train_batches: Limit | None
    limit_val_batches: Limit | Literal[0, 0.0] | None  # type: ignore[valid-type]
    fast_dev_run: StrictBool | Steps
    min_epochs: Annotated[int, Field(ge=0, le=MAX_EPOCHS)] | None
    min_steps: Steps | None
    max_time: Duration | dict[TimeUnit, Annotated[float, Field(ge=0, le=10**8)]] | None
    num_sanity_val_steps: Annotated[int, Field(ge=-1, le=MAX_STEPS)]
    profiler: Literal["simple", "advanced", "pytorch"] | dict[str, Any] | None
    deterministic: bool | Literal["warn"] | None
    benchmark: bool | None
    detect_anomaly: bool
    sync_batchnorm: bool
    enable_model_summary: bool
    enable_progress_bar: bool

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key in REFUSED.keys() & (self.model_extra or {}):
            raise ValueError(f"trainer.{key} cannot be honoured: {REFUSED[key]}")
        self.refuse_arguments()
        return self
