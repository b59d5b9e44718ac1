"""The model families of `survey.py`: a small member of each that has token-mixing attention, softmax or not.

Weights are random, so nothing is downloaded. Gates, such as squeeze-and-excitation, do not count.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import torchvision
from torch import nn

Build = Callable[[], tuple[nn.Module, Any]]  # a model and its input
Options = dict[str, Any]

# One for each of timm's source files, and a second where a file holds another kind of attention.
_TIMM_AS_THEY_ARE = """
    botnet26t_256 halonet26t lambda_resnet26t resnet50_clip cait_xxs24_224 coat_lite_tiny convit_tiny
    cpubone_nano crossvit_tiny_240 csatv2 davit_tiny deit_tiny_distilled_patch16_224 edgenext_xx_small
    efficientformer_l1 efficientformerv2_s0 efficientvit_b0 efficientvit_m0 emo_1m eva02_tiny_patch14_224
    fastvit_sa12 gcvit_xxtiny iformer_t levit_128s lowformer_b0 test_maxvit caformer_s18
    mobilenetv4_hybrid_medium mobilevit_xxs mobilevitv2_050 nextvit_small pit_ti_224 pvt_v2_b0 shvit_s1
    swiftformer_xs tiny_vit_5m_224 tinynext_t visformer_tiny test_vit vit_tiny_r_s16_p8_224 test_vit_relpos
    xcit_nano_12_p16_224
""".split()  # noqa: SIM905
_SHALLOW, _SHALLOW_STAGES = {"depth": 2}, {"depths": (2, 2, 2, 2)}
_TIMM: dict[str, Options] = {name: {} for name in _TIMM_AS_THEY_ARE} | {
    "beit_base_patch16_224": _SHALLOW,
    "deepseek_vit_412m": _SHALLOW,
    "gemma4_vit_167m": _SHALLOW,
    "hiera_tiny_224": {"stages": (1, 2, 2, 1)},
    "mobilenetv5_base": {"channel_multiplier": 0.25},
    "mvitv2_tiny": {},
    "naflexvit_base_patch16_map": _SHALLOW,
    "nest_tiny": {},
    "qwen3_vit_88m": _SHALLOW,
    "sam2_hiera_tiny": {},
    "samvit_base_patch16_224": {"depth": 3},
    "swin_tiny_patch4_window7_224": _SHALLOW_STAGES,
    "swinv2_cr_tiny_224": _SHALLOW_STAGES,
    "swinv2_tiny_window8_256": _SHALLOW_STAGES,
    "tnt_s_patch16_224": _SHALLOW,
    "twins_svt_small": _SHALLOW_STAGES,
    "vitamin_small_224": _SHALLOW,
    "volo_d1_224": {},
}

_BATCH = 2  # with one image, torch's BatchNorm on a CPU misreads a gradient that is channels-last
_IMAGE, _CLIP = (_BATCH, 3, 224, 224), (1, 3, 16, 224, 224)
_TORCHVISION = {
    "vit_b_32": _IMAGE,
    "swin_t": _IMAGE,
    "swin_v2_t": _IMAGE,
    "maxvit_t": _IMAGE,
    "swin3d_t": (1, 3, 4, 112, 112),
    "mvit_v2_s": _CLIP,
}

# Each class takes those of these that it has no default for. `input` is the shape of its input.
_SIZES: Options = {
    "image_size": 64,
    "patch_size": 16,
    "num_classes": 10,
    "dim": 64,
    "heads": 2,
    "mlp_dim": 64,
    "depth": 2,
    "cls_depth": 1,
    "spatial_depth": 1,
    "temporal_depth": 1,
    "mlp_mult": 2,
    "image_patch_size": 16,
    "frames": 4,
    "frame_patch_size": 2,
}
_STAGES, _VIDEO = {"depth": (1, 1, 1, 1), "input": _IMAGE}, (2, 3, 4, 64, 64)
# One for each architecture. Its many edits of `vit` and `simple_vit` count only if they change the attention.
# `local_vit` and `vit_nd_rotary` are missing, because they do not train on a CPU as they are.
_VIT_PYTORCH: dict[str, Options] = {
    "ats_vit.ViT": {"max_tokens_per_depth": (16, 8)},
    "cait.CaiT": {},
    "cct.CCT": {"img_size": 64, "embedding_dim": 64, "num_layers": 2, "num_heads": 2, "mlp_ratio": 1},
    "cross_vit.CrossViT": {"sm_dim": 32, "lg_dim": 64, "sm_patch_size": 8, "depth": 1},
    "crossformer.CrossFormer": _STAGES,
    "cvt.CvT": {"s3_depth": 1},
    "deepvit.DeepViT": {},
    "jet_vit.JetViT": {},
    "jumbo_vit.JumboViT": {},
    "learnable_memory_vit.ViT": {},
    "levit.LeViT": {"image_size": 224, "input": _IMAGE},
    "look_vit.LookViT": {"highres_patch_size": 8},
    "max_vit.MaxViT": _STAGES | {"dim": 32},
    "mobile_vit.MobileViT": {
        "image_size": (64, 64),
        "dims": (64, 80, 96),
        "channels": (16, 16, 24, 24, 48, 48, 64, 64, 80, 80, 320),
    },
    "na_vit.NaViT": {},
    "nest.NesT": {"patch_size": 4, "num_hierarchies": 3, "block_repeats": (1, 1, 1)},
    "normalized_vit.nViT": {},
    "parallel_vit.ViT": {},
    "pit.PiT": {"depth": (1, 1)},
    "regionvit.RegionViT": _STAGES,
    "rvt.RvT": {},
    "scalable_vit.ScalableViT": {"depth": (1, 1), "reduction_factor": (4, 2), "window_size": (8, 4)},
    "sep_vit.SepViT": _STAGES,
    "simple_flash_attn_vit.SimpleViT": {},
    "simple_vit.SimpleViT": {},
    "simple_vit_with_qk_norm.SimpleViT": {},
    "simple_vit_with_relative_proj_pos_bias.SimpleViT": {},
    "simple_vit_with_value_residual.SimpleViT": {},
    "t2t.T2TViT": {"depth": 2, "heads": 2, "mlp_dim": 64},
    "twins_svt.TwinsSVT": {"s3_depth": 1, "s4_depth": 1, "input": _IMAGE},
    "vit.ViT": {},
    "vit_5.ViT": {},
    "vit_for_small_dataset.ViT": {},
    "vit_with_patch_merger.ViT": {},
    "vivit.ViViT": {"input": _VIDEO},
    "wwt.WWT": {"num_slots": 4},
    "xcit.XCiT": {},
}

_ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_TRANSFORMERS: dict[str, Options] = {
    "aimv2_vision_model": _ENCODER,
    "beit": _ENCODER | {"use_relative_position_bias": True},
    "clip_vision_model": _ENCODER,
    "cvt": {"depth": [1, 2, 3]},
    "data2vec-vision": _ENCODER | {"use_shared_relative_position_bias": True},
    "deit": _ENCODER,
    "dinov2": _ENCODER,
    "dinov2_with_registers": _ENCODER,
    "dinov3_vit": _ENCODER,
    "donut-swin": {"embed_dim": 24, "depths": [2, 2, 2, 2]},
    "dpt": _ENCODER | {"image_size": 224},
    "glpn": {},
    "hiera": {"embed_dim": 24, "depths": [1, 2, 2, 1]},
    "ijepa": _ENCODER,
    "levit": {"depths": [1, 1, 1]},
    "mobilevit": {},
    "mobilevitv2": {"width_multiplier": 0.5},
    "pvt": {"depths": [1, 1, 1, 1]},
    "pvt_v2": {"depths": [1, 1, 1, 1]},
    "segformer": {},
    "siglip_vision_model": _ENCODER,
    "swiftformer": {},
    "swin": {"embed_dim": 24, "depths": [2, 2, 2, 2]},
    "swinv2": {"embed_dim": 24, "depths": [2, 2, 2, 2]},
    "vit": _ENCODER,
    "vit_mae": _ENCODER,
    "vit_msn": _ENCODER,
    "vitdet": _ENCODER | {"use_relative_position_embeddings": True},
    "yolos": _ENCODER | {"image_size": [224, 224]},
}


def families() -> Iterator[tuple[str, Build]]:
    """Each family as `library/member`. A library that is not installed is announced and left out."""
    yield from ((f"timm/{name}", partial(_timm, name)) for name in sorted(_TIMM))
    yield from ((f"torchvision/{name}", partial(_torchvision, name)) for name in _TORCHVISION)
    optional = ("vit_pytorch", _VIT_PYTORCH, _vit_pytorch), ("transformers", _TRANSFORMERS, _transformers)
    for library, members, build in optional:
        if importlib.util.find_spec(library):
            yield from ((f"{library}/{name}", partial(build, name)) for name in members)
        else:
            print(
                f"{library} is not installed, so its {len(members)} families are left out.", file=sys.stderr
            )


def _timm(name: str) -> tuple[nn.Module, Any]:
    model: Any = timm.create_model(name, num_classes=10, **_TIMM[name])
    channels, *size = model.pretrained_cfg["input_size"]
    size = (
        size if model.pretrained_cfg["fixed_input_size"] else [side if side <= 256 else 224 for side in size]
    )
    return model, torch.randn(_BATCH, channels, *size)


def _torchvision(name: str) -> tuple[nn.Module, Any]:
    return torchvision.models.get_model(name), torch.randn(_TORCHVISION[name])


def _vit_pytorch(name: str) -> tuple[nn.Module, Any]:
    module, class_name = name.split(".")
    model_class = getattr(importlib.import_module(f"vit_pytorch.{module}"), class_name)
    parameters = inspect.signature(model_class).parameters
    options = {
        key: _SIZES[key]
        for key in _SIZES
        if key in parameters and parameters[key].default is inspect.Parameter.empty
    }
    options |= _VIT_PYTORCH[name]
    images = torch.randn(options.pop("input", (2, 3, 64, 64)))
    return model_class(**options), [
        [images[0], images[1, :, :32]],
        [images[1]],
    ] if module == "na_vit" else images


def _transformers(name: str) -> tuple[nn.Module, Any]:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(name, **_TRANSFORMERS[name])
    return AutoModel.from_config(config, attn_implementation="eager"), torch.randn(_IMAGE)
