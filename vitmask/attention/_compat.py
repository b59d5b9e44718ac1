"""This package's uses of torch's private names. tests/test_compat.py has a test for each."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

# torch hands all of multi_head_attention_forward to a mode, which hides the SDPA call inside it. This copy
# does not. torch.overrides.redispatch_function replaces it once every supported release has that.
multi_head_attention_body = FunctionType(
    F.multi_head_attention_forward.__code__,
    # Given a __name__, the compiler would look these up in the module of that name.
    {name: item for name, item in vars(F).items() if name != "__name__"}
    | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor in nested tuples, lists and dicts. A public pytree would replace this."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the nesting with each tensor changed. A public pytree would replace this.

    Outside the compiler, a tensor that occurs twice, as query and key, stays one.
    """
    return tree_map_only(Tensor, change if torch.compiler.is_compiling() else functools.cache(change), value)


def current_function_mode() -> TorchFunctionMode | None:
    """The innermost active mode. A public view of the mode stack would replace this."""
    return _get_current_function_mode()


def outside_function_mode() -> AbstractContextManager[Any]:
    """A block in which the innermost mode is off. A public way to suspend a mode would replace this."""
    return _pop_mode_temporarily()


def call_with_side_effects(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A call, while compiling, that may enter a mode inside a checkpoint.

    It can go once the compiler sees that a mode which is left again has no side effect.
    """
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return unchecked(function, *args, **kwargs)


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its import of the compiler."""
    function._dynamo_marked_constant = True
    return function


@constant_when_compiled
def compiler_drops_side_effects() -> bool:
    """While compiling: whether this is inside a checkpoint, whose side effects an older torch forgets."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tracer
    return tracer.parent is not None and torch.__version__ < "2.14"


@contextmanager
def always_compiled() -> Iterator[None]:
    """A block in which a compiled function never runs eagerly: not past a limit, and not in `force_eager`.

    A public limit in every supported release, and a public view of the stance, would replace this.
    """
    is_off = torch._dynamo.eval_frame._stance.stance == "force_eager"
    with (
        torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20),
        torch.compiler.set_stance("default") if is_off else nullcontext(),
    ):
        yield


def is_overwritten_unseen(tensor: Tensor) -> bool:
    """While compiling: whether the graph assigns to `tensor[...]` or takes its `data`, unseen by any mode."""
    torch._dynamo.comptime.comptime(_look_at_users)
    return _answer()


_ANSWERS: list[bool] = []  # what runs as the compiler traces has no other way to return a value


def _look_at_users(tracing: Any) -> None:
    users = tracing.get_local("tensor").as_proxy().node.users
    _ANSWERS.append(any(u.target is operator.setitem or "_get_data_attr" in str(u.target) for u in users))


@constant_when_compiled
def _answer() -> bool:
    return _ANSWERS.pop()


def version_of(tensor: Tensor) -> int:
    """How often a tensor has been changed in place. A public counter would replace this."""
    return 0 if tensor.is_inference() else tensor._version


def in_dispatch_mode() -> bool:
    """Whether a TorchDispatchMode is active. A public query for that would replace this."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_func_transform() -> bool:
    """Whether torch.func's grad, vmap or the like is active. A public query for that would replace this."""
    return torch._C._are_functorch_transforms_active()


def in_functionalize() -> bool:
    """Whether one of the active transforms is torch.func.functionalize. The same query would replace this."""
    functorch = torch._C._functorch
    stack = functorch.get_interpreter_stack() or ()
    return any(transform.key() == functorch.TransformType.Functionalize for transform in stack)


def autograd_clock() -> int:
    """The number that autograd will give its next node. A public sequence number would replace this."""
    return torch._C._autograd._get_sequence_nr()


def autograd_clock_of_recomputed_pass() -> int | None:
    """In a backward pass, the number of the node that is running; otherwise None.

    A public way to carry a value from a checkpointed pass to its recomputation would replace this.
    """
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def softmax_backward(grad_weights: Tensor, weights: Tensor) -> Tensor:
    """weights * (grad_weights - sum(weights * grad_weights)) in one pass; written out, it takes three."""
    return torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)


def cpu_has_avx512_bf16() -> bool:
    """torch.cpu.get_capabilities replaces this once every supported release has it."""
    return torch.cpu._is_avx512_bf16_supported()


def enable_amx() -> bool:
    """Whether this process may use AMX, after asking the system. A public call to ask would replace this."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
