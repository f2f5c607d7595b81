"""A model without a head is recognised, and a classifier is never taken for one."""

import open_clip
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torchvision import models

from pcx.model.headless import is_headless


def verdict(model):
    with torch.no_grad():
        return is_headless(model, 0, model.eval()(torch.randn(2, 3, 32, 32)))


def with_head(head, model=None, name="fc"):
    model = model or models.shufflenet_v2_x0_5()
    model.set_submodule(name, head)
    return model


def mlp(width, *more):
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, width), *more)


class Unit(nn.Module):
    def forward(self, x):
        return functional.normalize(x)


def test_embeddings():
    vision = {"image_size": 32, "patch_size": 16, "width": 64, "layers": 1}
    sizes = {"img_size": 32, "embed_dim": 24, "depth": 1}
    for model in (
        timm.create_model("test_resnet", num_classes=0),
        timm.create_model("vit_base_patch32_clip_224.openai", **sizes),
        with_head(nn.Identity()),
        nn.DataParallel(with_head(nn.Sequential())),
        with_head(nn.Identity(), models.mobilenet_v3_small(), "classifier.3"),
        open_clip.CLIP(10, vision, {"width": 8, "heads": 1, "layers": 1, "vocab_size": 9}).visual,
        mlp(100, Unit()),
    ):
        assert verdict(model) is True
    assert is_headless(mlp(3), "pooler_output", torch.randn(2, 3, 1, 1)) is True


def test_classifiers():
    sizes = {"img_size": 32, "embed_dim": 24, "depth": 1}
    named = mlp(512)
    named.class_names = list(map(str, range(512)))
    for model in (
        timm.create_model("test_resnet", num_classes=256),
        timm.create_model("vit_base_patch32_clip_224.openai", num_classes=10, **sizes),
        timm.create_model("vit_base_patch32_clip_224.laion2b_ft_in1k", **sizes),
        models.squeezenet1_1(num_classes=10),
        with_head(nn.Sequential(nn.Linear(1024, 10), nn.Dropout(), nn.Identity())),
        nn.Sequential(with_head(nn.Identity()), nn.Linear(1024, 10)),
        mlp(64, Unit(), nn.Linear(64, 1000, bias=False)),
        mlp(2, Unit()),
        mlp(256, nn.LogSoftmax(1)),
        named,
    ):
        assert verdict(model) is False
    assert is_headless(mlp(3), 0, torch.eye(128)[:2]) is False  # a confident softmax
    assert is_headless(mlp(3), "logits", torch.randn(2, 512)) is False


@pytest.mark.parametrize("width", [128, 384, 768])
def test_a_width_of_embeddings_is_suspect(width):
    assert verdict(mlp(width)) is None
