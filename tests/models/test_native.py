import copy

import pytest
import torch
import torch.nn.functional as F
from timm.models.naflexvit import NaFlexEmbeds

from vitmask import swap_attention
from vitmask.attention import masked_safe, reference, sdpa
from vitmask.models.build import build_model
from vitmask.models.native import native_input
from vitmask.settings import ModelSettings


def padded(images, length, junk):
    def pad(tensor, value):
        return F.pad(tensor, (0, 0, 0, length - len(tensor)), value=value)

    patches = torch.stack([pad(image.flatten(0, 1), junk) for image in images])
    grids = [torch.cartesian_prod(*map(torch.arange, image.shape[:2])) for image in images]
    valid = torch.stack([torch.arange(length) < len(grid) for grid in grids])
    return patches, torch.stack([pad(grid, 0 if junk == 0 else 99) for grid in grids]), valid


@pytest.mark.parametrize(
    "pooling", [{}, {"class_token": True, "global_pool": "token"}, {"global_pool": "map"}]
)
@pytest.mark.parametrize(
    ("backend", "mask_queries"),
    [(sdpa, False), (reference, False), (masked_safe, False), (masked_safe, True)],
)
def test_logits_ignore_batch_mates_and_padding(backend, mask_queries, pooling):
    model = swap_attention(
        build_model(ModelSettings.parse(dict(depth=2, **pooling)), 10, native=True), backend
    ).eval()
    options = {"prefix_tokens": model.num_prefix_tokens, "mask_queries": mask_queries}
    images = [torch.randn(*grid, 48) for grid in [(3, 5), (7, 7), (1, 1)]]
    alone = torch.cat(
        [model(native_input(*padded([image], image[..., 0].numel(), 0), **options)) for image in images]
    )
    for length, junk in [(49, 0), (49, torch.nan), (80, 1e30)]:
        torch.testing.assert_close(model(native_input(*padded(images, length, junk), **options)), alone)


@pytest.mark.parametrize("size", [(28, 28), (12, 40)])
def test_positions_and_their_gradient_are_timms(size):
    ours = build_model(ModelSettings.parse({"depth": 1, "img_size": size}), 10, native=True).embeds
    theirs = copy.deepcopy(ours)
    theirs.__class__ = NaFlexEmbeds
    images = [torch.randn(*grid, 48) for grid in [(3, 5), (7, 7), (1, 1), (2, 24), (13, 1), (3, 10)] * 9]
    patches, coordinates, valid = padded(images, 50, 0)
    direction = torch.randn(len(images), 50, 64)

    def with_gradient(output, embeds):
        return output, *torch.autograd.grad(output, embeds.pos_embed, direction)

    expected = with_gradient(theirs(patches, coordinates, valid)[0], theirs)
    found = with_gradient(ours(patches, coordinates, valid)[0], ours)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=1e-6)
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=2e-5)


def test_a_native_step_reads_nothing_back_from_the_device():
    """The meta device has no values to read."""
    model = build_model(ModelSettings.parse({"depth": 1}), 10, native=True).to("meta")
    batch = (part.to("meta") for part in padded([torch.randn(3, 5, 48), torch.randn(7, 7, 48)], 49, 0))
    model(native_input(*batch, prefix_tokens=0, mask_queries=False)).sum().backward()
    assert model.embeds.pos_embed.grad.shape == (1, 7, 7, 64)
