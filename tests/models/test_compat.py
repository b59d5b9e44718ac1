"""The private names of timm that vitmask/models/_compat.py uses."""

import pytest
import torch
from timm.models.naflexvit import NaFlexEmbeds

from vitmask.models._compat import EmbedsWithoutWaiting

OPTIONS = {"patch_size": 4, "embed_dim": 8, "pos_embed_grid_size": (7, 7), "proj_type": "linear"}
COORDINATES = torch.cartesian_prod(torch.arange(3), torch.arange(5))[None]


def test_apply_learned_naflex_pos_embed_is_where_timm_waits_for_the_device():
    """The meta device has no values to read."""
    batch = torch.empty(1, 15, 48, device="meta"), COORDINATES.to("meta")
    EmbedsWithoutWaiting(**OPTIONS).to("meta")(*batch)
    with pytest.raises(RuntimeError, match="meta"):
        NaFlexEmbeds(**OPTIONS).to("meta")(*batch)


def test_apply_learned_naflex_pos_embed_serves_for_other_interpolations():
    ours, theirs = (
        kind(**OPTIONS, pos_embed_interp_mode="bilinear") for kind in (EmbedsWithoutWaiting, NaFlexEmbeds)
    )
    ours.load_state_dict(theirs.state_dict())
    patches = torch.randn(1, 15, 48)
    assert torch.equal(ours(patches, COORDINATES)[0], theirs(patches, COORDINATES)[0])
