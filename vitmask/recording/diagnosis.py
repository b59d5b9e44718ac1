"""The NaN diagnosis in words: an `Origin` as an error that names the layer, the cause and the remedy."""

from vitmask.errors import NonFiniteError
from vitmask.numerics.nan_trace import Cause, Origin, Place

_PLACES: dict[Place, str] = {
    "weights": "the weights {}",
    "attention_input": "{}, before the attention call",
    "forward": "the forward pass of {}",
    "loss": "{}, from finite logits",
    "output_gradient": "the backward pass, on the way into {}",
    "backward": "the backward pass of {}",
    "gradient": "the gradient of {}",
}
_CALM_DOWN = "lower {lr}, lengthen the warm-up, or {clip}"
_REASONS_AND_REMEDIES: dict[Cause, tuple[str, str]] = {
    "bad_batch": ("The batch itself holds a NaN", "check the data and its preprocessing"),
    "diverged": ("Training has probably diverged", _CALM_DOWN),
    "float16_overflow": ("float16 overflows above 65,504", "try {bf16}"),
    "masked_rows": (
        "Its mask has {rows:,} fully masked rows (query {query} of image {image} is one), and a softmax over "
        "no keys is 0/0",
        "use {masked_safe}, which gives zeros there, or vitmask.masked_softmax in your code",
    ),
    "scores_beyond_float32": (
        "Query times key reaches {product:.3g}, beyond float32, so training has probably diverged",
        _CALM_DOWN,
    ),
    "scores_beyond_dtype": (
        "Query times key reaches {product:.3g}, beyond {dtype}",
        "use {masked_safe}, which computes scores in float32, or {bf16}",
    ),
    "backend": (
        "{backend}() made it from finite inputs and scores up to {score:.3g}",
        "run {check} to find the cause",
    ),
    "extra_loss": (
        "The attention gave context.add_loss a `{name}` that is not finite, from finite activations",
        "look in that loss for an overflow, or for a logarithm, root or division at zero",
    ),
    "not_repeated": ("The images were finite when run again", "look {elsewhere}"),
    "untraced": ("It could not be traced ({error})", "look for it with {anomaly_detection}"),
}
# How each term of a remedy is said to a user of the trainer, and to one whose own loop has no config.
_TERMS = {
    "lr": ("optim.lr", "the learning rate"),
    "clip": ("set optim.clip_norm", "clip the gradient"),
    "bf16": ("trainer.precision=bf16-mixed", "bfloat16"),
    "masked_safe": ("attention=masked_safe", "swap_attention(model, masked_safe)"),
    "check": ("`vitmask check` with the same attention settings", "check_attention on it"),
    "anomaly_detection": ("trainer.detect_anomaly=true", "torch.autograd.detect_anomaly"),
    "elsewhere": (
        "for an overflow of the sum, or a flaky kernel",
        "at the loss, at dropout, or at an earlier batch of the step",
    ),
}


def non_finite_error(what: str, step: int, origin: Origin, *, own_loop: bool = False) -> NonFiniteError:
    """The error for a loss, gradient or other `what` that was not finite at `step`."""
    terms = {name: plain if own_loop else key for name, (key, plain) in _TERMS.items()}
    reason, remedy = (text.format(**terms, **origin.facts) for text in _REASONS_AND_REMEDIES[origin.cause])
    where = ""
    if origin.place is not None:
        on_rank = "" if origin.rank is None else f", on rank {origin.rank}"
        where = f"It first arose in {_PLACES[origin.place].format(origin.module)}{on_rank}. "
    message = f"The {what} is not finite at step {step}. {where}{reason}: {remedy}."
    return NonFiniteError(message, step, origin.module, remedy)
