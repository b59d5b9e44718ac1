"""A backend's parameters in a model: where they are kept, and which take no weight decay."""

from torch import nn

BACKEND = "attention_backend"  # the child of an attention module that holds them


def is_in_backend(name: str) -> bool:
    """Whether a module's name or a state key belongs to a backend."""
    return BACKEND in name.split(".")


def spared_from_decay(backend: nn.Module) -> set[str]:
    """Those that the backend's `no_weight_decay()` names. Without one, all but the kernels of its layers.

    Gates, sinks, temperatures and bias tables mean something by their size, so they should not shrink.
    """
    if hasattr(backend, "no_weight_decay"):
        return set(backend.no_weight_decay())  # type: ignore[operator]
    layers = (nn.Linear, nn.Conv1d, nn.Conv2d)
    kernels = {f"{name}.weight" for name, layer in backend.named_modules() if isinstance(layer, layers)}
    return {name for name, _ in backend.named_parameters() if name not in kernels or "gate" in name}


class NoWeightDecay:
    """The `no_weight_decay` method that timm's optimisers read: the model's own names, and its backends'."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self) -> set[str]:
        own = getattr(type(self.model), "no_weight_decay", lambda model: ())(self.model)
        backends = {
            name: module for name, module in self.model.named_modules() if name.split(".")[-1] == BACKEND
        }
        return {
            *own,
            *(f"{name}.{key}" for name, module in backends.items() for key in spared_from_decay(module)),
        }
