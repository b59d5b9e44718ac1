"""Each private name that attention and distributed use. A failure here names what torch has changed."""

import ast
import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.commands import ROOT
from vitmask.attention import _compat as attention
from vitmask.distributed._compat import cpu_has_bf16


class Seen(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.functions.append(func)
        return func(*args, **kwargs or {})


def test_multi_head_attention_body_shows_its_sdpa_call():
    layer, tokens = torch.nn.MultiheadAttention(4, 2), torch.ones(3, 1, 4)
    arguments = (
        tokens,
        tokens,
        tokens,
        4,
        2,
        layer.in_proj_weight,
        None,
        None,
        None,
        False,
        0,
        torch.eye(4),
        None,
    )
    with Seen() as seen:
        attention.multi_head_attention_body(*arguments, need_weights=False)
    assert F.scaled_dot_product_attention in seen.functions


def test_current_function_mode_and_outside_function_mode():
    with Seen() as seen:
        assert attention.current_function_mode() is seen
        with attention.outside_function_mode():
            torch.ones(1)
    assert not seen.functions


def test_call_with_side_effects():
    def noted(x):
        notes.append("ran")
        return x.sin()

    def compiled(function):
        torch.compiler.reset()
        checkpointed = functools.partial(checkpoint, function, use_reentrant=False)
        return torch.compile(lambda x: checkpointed(x), backend="eager", fullgraph=True)

    notes, x = [], torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"(?i)side.?effect"):
        compiled(noted)(x)
    assert compiled(lambda x: attention.call_with_side_effects(noted, x))(x) == x.sin()


def test_tensors_in_and_map_tensors():
    nested = (torch.ones(1), {"a": [None, torch.ones(2)]})
    assert [len(tensor) for tensor in attention.tensors_in(nested)] == [1, 2]
    assert attention.map_tensors(len, nested) == (1, {"a": [None, 2]})
    query, key = attention.map_tensors(torch.clone, [torch.ones(2)] * 2)
    assert query is key


def test_constant_when_compiled():
    untraceable = attention.constant_when_compiled(lambda: len(Path("a/b").resolve().name))
    torch.compiler.reset()
    assert torch.compile(lambda x: x + untraceable(), backend="eager", fullgraph=True)(torch.ones(())) == 2


def test_compiler_drops_side_effects():
    def asking(x):
        return x + attention.compiler_drops_side_effects()

    torch.compiler.reset()
    both = torch.compile(lambda x: (asking(x), checkpoint(asking, x, use_reentrant=False)), backend="eager")
    assert both(torch.zeros((), requires_grad=True)) == (0, int(torch.__version__ < "2.14"))


def test_is_overwritten_unseen():
    def asking(x):
        plain, assigned, with_data = x + 1, x + 2, x + 3
        assigned[0] = 0
        with_data.data.zero_()
        return [attention.is_overwritten_unseen(each) for each in (plain, assigned, with_data)], plain

    torch.compiler.reset()
    assert torch.compile(asking, backend="eager", fullgraph=True)(torch.ones(2))[0] == [False, True, True]


def test_version_of():
    assert attention.version_of(torch.ones(1).add_(1).mul_(2)) == 2


def test_in_dispatch_mode():
    assert not attention.in_dispatch_mode()
    with FlopCounterMode(display=False):
        assert attention.in_dispatch_mode()


def test_in_func_transform():
    assert not attention.in_func_transform()
    assert torch.vmap(lambda x: x * attention.in_func_transform())(torch.ones(1)) == 1


def test_in_functionalize():
    assert not torch.vmap(lambda x: x * attention.in_functionalize())(torch.ones(1))
    assert torch.func.functionalize(lambda x: x * attention.in_functionalize())(torch.ones(1))


def test_autograd_clock_and_autograd_clock_of_recomputed_pass():
    weight, before, moments = torch.ones(1, requires_grad=True), attention.autograd_clock(), []
    doubled = weight * 2
    doubled.register_hook(lambda grad: moments.append(attention.autograd_clock_of_recomputed_pass()))
    doubled.sum().backward()
    assert moments == [before]
    assert attention.autograd_clock_of_recomputed_pass() is None


def test_softmax_backward():
    scores, upstream = torch.randn(2, 5, requires_grad=True), torch.randn(2, 5)
    (expected,) = torch.autograd.grad(weights := scores.softmax(-1), scores, upstream)
    torch.testing.assert_close(attention.softmax_backward(upstream, weights), expected)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux's list of the CPU's features")
def test_cpu_has_avx512_bf16_cpu_has_bf16_and_enable_amx():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert attention.cpu_has_avx512_bf16() == ("avx512_bf16" in flags)
    assert cpu_has_bf16() == bool({"avx512_bf16", "amx_tile"} & flags)
    assert attention.enable_amx() in (False, "amx_tile" in flags)  # the system may still refuse


def test_no_other_file_uses_a_private_name():
    public = {"_replace", "_fields", "_asdict", "_make"}  # a named tuple's
    for file in (ROOT / "vitmask").rglob("*.py"):
        tree = ast.parse(file.read_text())
        defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        for node in ast.walk(tree) if file.name != "_compat.py" else ():
            names = []
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "os"):
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("vitmask"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            private = {name for name in names if name.startswith("_") and not name.startswith("__")}
            assert private <= public | defined, file
