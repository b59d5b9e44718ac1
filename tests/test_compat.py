"""Each use of a private name in a `_compat.py`. A failure here names what the library has changed."""

import ast
import multiprocessing
import signal

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tests.commands import ROOT
from vitmask.attention import _compat as attention
from vitmask.data import _compat as data
from vitmask.numerics import _compat as numerics
from vitmask.training import _compat as training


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
    assert attention.call_with_side_effects(divmod, 7, 2) == (3, 1)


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


def test_cpu_has_avx512_bf16_cpu_has_bf16_and_enable_amx():
    assert attention.cpu_has_bf16() >= max(attention.cpu_has_avx512_bf16(), attention.enable_amx())


def test_tensors_in():
    assert [len(t) for t in numerics.tensors_in((torch.ones(1), {"a": [None, torch.ones(2)]}))] == [1, 2]


def test_map_tensors():
    assert numerics.map_tensors(len, (torch.ones(1), {"a": [None, torch.ones(2)]})) == (1, {"a": [None, 2]})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_all_finite_on_cpu(dtype):
    kind = torch.finfo(dtype)
    edges = torch.tensor([-0.0, kind.max, kind.smallest_normal / 4, 0.1], dtype=dtype).repeat(20)
    assert numerics.all_finite_on_cpu([checked := edges.clone()])
    assert torch.equal(checked.view(torch.uint8), edges.view(torch.uint8))
    for junk in (torch.nan, -torch.inf):
        assert not numerics.all_finite_on_cpu([edges, torch.tensor([1, junk], dtype=dtype)])


def test_stop_workers():
    before = multiprocessing.active_children()
    batches = iter(torch.utils.data.DataLoader(range(3), num_workers=1, persistent_workers=True))
    data.stop_workers(batches)
    assert multiprocessing.active_children() == before


def test_norms_of():
    assert training.norms_of([torch.tensor([3.0, 4.0]), torch.zeros(2, 2)]).tolist() == [5, 0]


@pytest.mark.parametrize("skip", [False, True])
def test_skip_fused_steps(skip):
    weight = torch.ones(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.AdamW([weight], fused=True)
    training.skip_fused_steps(optimizer, torch.tensor(skip))
    optimizer.step()
    assert (weight.item() == 1) == skip


class Events(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.events = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, batch_idx):
        self.events.append(f"epoch {self.current_epoch} batch {batch_idx}")
        self.handler = signal.getsignal(signal.SIGTERM)
        return self.weight * 1

    def validation_step(self, batch):
        self.events.append(f"validation {self.global_step}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore")
def test_drive_by_step_and_leave_signals_alone():
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    module, trainer = Events(), lightning.Trainer(accelerator="cpu", max_steps=5, max_epochs=3, **quiet)
    training.leave_signals_alone(trainer)
    training.drive_by_step(
        trainer, 3, 2, lambda: module.events.append("step"), lambda: trainer.global_step % 2
    )
    trainer.fit(module, *(torch.utils.data.DataLoader(range(count)) for count in (2, 1)))
    expected = ["validation 3", "epoch 1 batch 1", "step", "epoch 2 batch 0", "step", "validation 5"]
    assert module.events == expected
    assert module.handler == signal.getsignal(signal.SIGTERM)


def test_no_other_file_uses_a_private_name():
    public = {"_replace", "_fields", "_asdict"}  # a named tuple's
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
