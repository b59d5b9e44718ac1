import pytest
import torch
import torch.nn.functional as F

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
