"""Which kernel `masked_safe` runs, what it says about that, and the self-test of a fast one."""

import functools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.attention.harness import assert_all_close, exact, kernel_of, qkv, run
from vitmask import Context, Site, check_attention, swap_attention
from vitmask.attention import masked_safe, sdpa, variants
from vitmask.attention.backends.masked_safe import dispatch, function
from vitmask.attention.backends.masked_safe.cpu import launch
from vitmask.attention.backends.masked_safe.cpu.launch import CpuKernel
from vitmask.errors import AttentionError


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(dispatch, "_self_tests", {})
    for name in ("_fast_kernels", "_warn_once"):
        monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_option_takes_the_fastest_kernel_without_a_word(dtype, caplog):
    bias = torch.randn(9, 11, requires_grad=True)
    kernel = kernel_of(qkv(dtype=dtype), attn_mask=bias, is_causal=True, dropout_p=0.1)
    assert kernel == launch.cpu_kernels(dtype)[0].name
    assert not caplog.records


@pytest.mark.parametrize("name", ["Differential", "Gated", "RelativeBias", "Sinks", "Window"])
def test_the_variants_that_are_a_softmax_take_the_fastest_kernel(name, monkeypatch):
    site, variant, ran = Site("attn", 0, 1, 3, 8, 24, (2, 4)), getattr(variants, name), []
    monkeypatch.setattr(dispatch, "self_test", lambda kernel, case: ran.append(kernel.name))
    context = {"context": Context(site, torch.randn(2, 9, 24), prefix_tokens=1, grid=site.grid)}
    call = *qkv(keys=9), torch.arange(9).view(1, 9) < 7, 0.1
    variant(site)(*call, **context if "context" in variant.forward.__annotations__ else {})
    assert set(ran) == {"cpu_fma"}


@pytest.mark.parametrize(
    ("inputs", "mask", "reason"),
    [
        ({"dtype": torch.float64}, None, "do not compute in torch.float64"),
        ({}, torch.zeros(9, 11, dtype=torch.float64), "float64 mask"),
        ({"keys": 0}, None, "empty"),
    ],
)
def test_a_call_that_takes_the_portable_kernel_says_why_once(inputs, mask, reason, caplog):
    with dispatch.quiet_kernel_choice():
        assert kernel_of(qkv(**inputs), attn_mask=mask) == "portable"
    assert not caplog.records
    for _ in range(2):
        run(masked_safe, qkv(**inputs), mask)
    (message,) = caplog.messages
    assert reason in message


def test_the_portable_kernel_can_be_asked_for(monkeypatch, caplog):
    monkeypatch.setenv("VITMASK_KERNEL", "portable")
    assert kernel_of(qkv()) == "portable"
    assert not caplog.records


def test_without_a_compiler_the_portable_kernel_runs_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(launch, "library", launch.library.__wrapped__)
    assert kernel_of(qkv()) == kernel_of(qkv(), is_causal=True) == "portable"
    (message,) = caplog.messages
    assert "no-such-compiler" in message


@pytest.mark.parametrize(("index", "part"), list(enumerate(["query", "key", "value", "mask"])))
@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_kernel_that_is_wrong_in_its_self_test_is_an_error_every_time(index, part, factor, monkeypatch):
    def wrong(*arguments, right=CpuKernel.backward):
        grads = right(*arguments)
        grads[index].mul_(factor)
        return grads

    monkeypatch.setattr(CpuKernel, "backward", wrong)
    for _ in range(2):
        with pytest.raises(AttentionError, match=f"cpu_fma kernel is wrong.*{part} gradient.*VITMASK_KERNEL"):
            masked_safe(*qkv(), torch.randn(9, 11, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_check_does_not_take_a_wrong_kernel_for_one_that_refuses_a_dtype(dtype, monkeypatch):
    def wrong(kernel, call, right=CpuKernel.forward):
        return right(kernel, call._replace(scale=call.scale * (1 + (call.query.dtype == dtype))))

    monkeypatch.setattr(CpuKernel, "forward", wrong)
    report = check_attention(masked_safe, device="cpu")
    assert not report.ok
    assert "kernel is wrong" in report["runs"].detail


def test_a_kernel_that_cannot_start_is_replaced_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(CpuKernel, "forward", lambda *_: 1 / 0)
    tensors = qkv()
    assert_all_close(run(masked_safe, tensors), exact(tensors), 1e-5)
    assert kernel_of(tensors) == "portable"
    (message,) = caplog.messages
    assert "ZeroDivisionError" in message


def test_a_self_test_draws_none_of_the_runs_random_numbers():
    tensors, outputs = qkv(), []
    for _ in range(2):
        torch.manual_seed(0)
        outputs.append((masked_safe(*tensors, dropout_p=0.5), torch.rand(1)))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_a_call_that_skips_the_checks_is_one_that_has_passed_them():
    query, key, value = tensors = qkv()
    mask = torch.rand(1, 1, 9, 11) > 0.3
    for _ in range(2):
        for options in ({}, {"scale": 1}, {"scale": 0.3}, {"is_causal": True}, {"attn_mask": mask}):
            torch.testing.assert_close(masked_safe(*tensors, **options), sdpa(*tensors, **options))
        with torch.autocast("cpu"):
            assert masked_safe(*tensors).dtype == torch.bfloat16
        for wrong in ((query, key.half(), value), (query, key, value[:, :, :3]), (*tensors, mask.int())):
            with pytest.raises(AttentionError):
                masked_safe(*wrong)


def naflex_batch():
    valid = torch.arange(16) < torch.tensor([[16], [12]])
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
    return {"patches": torch.randn(2, 16, 768), "patch_coord": places, "patch_valid": valid}


SMALL = {"depth": 1, "embed_dim": 128, "num_heads": 2}
TIMM_MODELS = {  # the arguments, the image size, and the kind of mask
    "vit_tiny_patch16_224": (SMALL | {"img_size": 32, "attn_drop_rate": 0.1}, 32, None),
    "beit_base_patch16_224": (SMALL | {"img_size": 32}, 32, "learned"),
    "vit_relpos_small_patch16_224": (SMALL | {"img_size": 32}, 32, "learned"),
    "naflexvit_base_patch16_map": (SMALL, None, "constant"),
    "swin_tiny_patch4_window7_224": ({"depths": (2,), "num_heads": (3,), "img_size": 56}, 56, "learned"),
}


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_the_masks_of_timms_models_take_triton_on_a_gpu(name, monkeypatch):
    pytest.importorskip("triton")
    timm, (arguments, size, kind), calls = pytest.importorskip("timm"), TIMM_MODELS[name], []

    def recording(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
        calls.append(
            (query.bfloat16(), key.bfloat16(), value.bfloat16(), attn_mask, dropout_p, is_causal, scale)
        )
        return sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale)

    model = timm.create_model(name, **arguments)
    for module in model.modules():
        if hasattr(module, "fused_attn"):  # Swin's is off by default
            module.fused_attn = True
    with torch.autocast("cpu", torch.bfloat16):
        swap_attention(model, recording)(torch.randn(2, 3, size, size) if size else naflex_batch())
    masks = (call[3] for call in calls)
    assert {None if m is None else "learned" if m.requires_grad else "constant" for m in masks} == {kind}

    def on_a_gpu(item):
        if not torch.is_tensor(item):
            return item
        fake = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="cuda")
        return fake.requires_grad_(item.requires_grad)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    chosen = set()

    def choose(call):
        chosen.add((dispatch.choose(call, run_self_test=False)[0].name, call.mask_needs_grad))
        return call.query

    monkeypatch.setattr(function, "attend", choose)
    with FakeTensorMode(), torch.no_grad():  # torch 2.9's autograd aborts on a GPU that is not there
        for call in calls:
            masked_safe(*map(on_a_gpu, call))
    assert chosen == {("triton", kind == "learned")}
