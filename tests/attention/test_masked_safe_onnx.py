"""Swapped models in `torch.onnx.export`, run by ONNX Runtime."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.attention.harness import qkv
from vitmask import swap_attention
from vitmask.attention import masked_safe, variants

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv = 2, nn.Linear(16, 48)

    def heads(self, tokens):
        return self.qkv(tokens).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)

    def forward(self, tokens, mask):
        return F.scaled_dot_product_attention(*self.heads(tokens), mask).transpose(1, 2).flatten(2)


class ByHand(Fused):
    def forward(self, tokens, mask):
        query, key, value = self.heads(tokens)
        scores = (query @ key.transpose(-2, -1) * 8**-0.5).masked_fill(~mask, -torch.inf)
        return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


class Layers(nn.ModuleList):
    def forward(self, tokens, mask):
        return torch.stack([layer(tokens, mask) for layer in self])


class Calls(nn.Module):
    def forward(self, query, key, value, mask):
        causal = masked_safe(query, key, value, mask, is_causal=True, scale=0.2)
        return torch.stack([masked_safe(query, key, value, mask), causal])


def exported(model, inputs, folder, **options):
    """The model as a function that ONNX Runtime computes."""
    torch.onnx.export(model.eval(), tuple(inputs), folder / "model.onnx", verbose=False, **options)
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def padded(*lengths):
    """Tokens with NaN in their padding, a mask that blocks it both ways, and which tokens are real."""
    real = torch.arange(9) < torch.tensor(lengths)[:, None]
    tokens = torch.randn(len(lengths), 9, 16).masked_fill(~real[..., None], torch.nan)
    return tokens, real[:, None, :, None] & real[:, None, None, :], real


def test_fused_and_handwritten_sites_and_a_variant_keep_their_guarantees_at_any_batch_size(tmp_path):
    model = swap_attention(Layers([Fused(), ByHand(), ByHand()]), masked_safe)
    swap_attention(model, variants.RelativeBias, sites=[2], grid=(2, 4), prefix_tokens=1)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    batch = {0: torch.export.Dim.DYNAMIC}
    run = exported(model, padded(9, 9)[:2], tmp_path, dynamic_shapes=(batch, batch))
    tokens, mask, real = padded(9, 4, 0)
    output = run(tokens, mask)
    torch.testing.assert_close(output, model(tokens, mask))
    assert output[:, real].all()
    assert not output[:, ~real].any()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_a_float_mask_blocks_and_shifts_as_in_torch(dynamo, dtype, tmp_path):
    (query, key, value), mask = qkv(dtype=dtype), torch.randn(9, 11)
    run = exported(Calls(), (query, key, value, mask), tmp_path, dynamo=dynamo)
    mask[1], mask[2], mask[3] = -torch.inf, torch.finfo(mask.dtype).min, -1e9
    mask[:, 7], mask[0, 0] = -torch.inf, -torch.inf
    query[:, :, 1:3] = key[:, :, 7] = value[:, :, 7] = torch.nan
    output = run(query, key, value, mask)
    torch.testing.assert_close(output, Calls()(query, key, value, mask))
    assert not output[..., 1:3, :].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", variants.__all__)
def test_every_variant(name, tmp_path):
    model = swap_attention(Layers([Fused(), ByHand()]), getattr(variants, name), grid=(2, 4), prefix_tokens=1)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    tokens, mask, _ = padded(9, 4)
    tokens = tokens.nan_to_num()
    output = exported(model, padded(9, 9)[:2], tmp_path)(tokens, mask)
    torch.testing.assert_close(output, model(tokens, mask))


def test_an_exported_program_is_refused_with_the_remedy(tmp_path):
    inputs = *qkv(), torch.randn(9, 11)
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"Give torch\.onnx\.export the model itself"):
        torch.onnx.export(
            torch.export.export(Calls(), inputs), inputs, tmp_path / "model.onnx", verbose=False
        )
