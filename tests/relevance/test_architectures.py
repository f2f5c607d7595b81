"""One small member of each family: the default layer, unchanged logits, conserved relevance."""
# ruff: noqa: E501

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torchvision import models
from torchvision.models.convnext import CNBlockConfig

import pcx
from tests import reference as ref

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options)


def image(size=32):
    return lambda: torch.randn(2, 3, size, size)


def tokens():
    return {
        "input_ids": torch.randint(1, 50, (2, 7)),
        "attention_mask": torch.tensor([[1] * 7, [1] * 5 + [0] * 2]),
    }


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")
    return ref.Net(
        lambda n, x: n.head(n.body(n.embed(x).transpose(0, 1)).mean(0)),
        embed=nn.Embedding(50, 8),
        body=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        head=nn.Linear(8, 3),
    )


def of_dimension(d):
    convolution, norm = getattr(nn, f"Conv{d}d"), getattr(nn, f"BatchNorm{d}d")
    return lambda: nn.Sequential(
        convolution(2, 4, 3), norm(4), nn.ELU(), getattr(nn, f"InstanceNorm{d}d")(4), convolution(4, 6, 3),
        nn.GroupNorm(2, 6), nn.ReLU(), getattr(nn, f"AdaptiveAvgPool{d}d")(1), nn.Flatten(), nn.Linear(6, 3),
    )  # fmt: skip


VIT = {"img_size": 32, "embed_dim": 24, "depth": 2}
FAMILIES = {
    "vgg": (lambda: nn.Sequential(models.vgg.make_layers([8, "M", 8, "M"]), nn.Flatten(), nn.Linear(512, 3)), image(), "0.3", 8),
    "resnet": (models.resnet18, image(64), "layer4", 512),
    "resnext": (lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, groups=4, width_per_group=4), image(64), "layer4", 2048),
    "densenet": (lambda: models.DenseNet(4, (2, 2), 8), image(), "features", 16),
    "mobilenet v2": (lambda: models.mobilenet_v2(width_mult=0.25), image(64), "features", 1280),
    "mobilenet v3": (models.mobilenet_v3_small, image(64), "features", 576),
    "efficientnet": (models.efficientnet_b0, image(64), "features", 1280),
    "regnet": (models.regnet_y_400mf, image(64), "trunk_output", 440),
    "inception": (lambda: models.inception_v3(init_weights=False), image(107), "Mixed_7c", 2048),
    "convnext": (lambda: models.ConvNeXt([CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]), image(), "features", 16),
    "vit": (lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32), image(), "encoder", 16),
    "swin": (lambda: models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2]), image(), "norm", 16),
    "timm vgg": (from_timm("vgg11", mlp_ratio=0.01), image(), "features.18", 512),
    "timm resnet": (from_timm("resnet10t"), image(64), "layer4", 512),
    "timm resnext": (from_timm("seresnext26d_32x4d"), image(64), "layer4", 2048),
    "timm densenet": (from_timm("densenet121", block_config=(2, 2)), image(), "features", 128),
    "timm mobilenet v2": (from_timm("mobilenetv2_035"), image(64), "bn2", 1280),
    "timm mobilenet v3": (from_timm("mobilenetv3_small_050"), image(64), "blocks", 288),
    "timm efficientnet": (from_timm("tf_efficientnet_b0"), image(64), "bn2", 1280),
    "timm regnet": (from_timm("regnety_002"), image(64), "s4", 368),
    "timm inception": (from_timm("inception_v3"), image(107), "Mixed_7c", 2048),
    "timm convnext": (from_timm("convnext_atto"), image(64), "stages", 320),
    "timm convnext v2": (from_timm("convnextv2_atto"), image(64), "stages", 320),
    "timm vit": (from_timm("vit_tiny_patch16_224", **VIT), image(), "norm", 24),
    "timm deit": (from_timm("deit_tiny_distilled_patch16_224", **VIT), image(), "norm", 24),
    "timm swin": (from_timm("swin_tiny_patch4_window7_224", img_size=56, embed_dim=12, depths=(2, 2), num_heads=(2, 2)), image(56), "norm", 24),
    "hf resnet": (lambda: hf.ResNetForImageClassification(hf.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32])), image(), "resnet.encoder", 32),
    "hf vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=32, **TINY)), image(), "vit", 16),
    "hf vit, eager": (lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=32, attn_implementation="eager", **TINY)), image(), "vit", 16),
    "hf bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(vocab_size=50, **TINY)), tokens, "bert.encoder", 16),
    "sequence-first encoder": (encoder, lambda: tokens()["input_ids"], "body", 8),
    "signal": (of_dimension(1), lambda: torch.randn(2, 2, 20), "5", 6),
    "volume": (of_dimension(3), lambda: torch.randn(2, 2, 7, 7, 7), "5", 6),
    "table": (lambda: nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 7), nn.GELU(), nn.Linear(7, 2)), lambda: torch.randn(2, 5), "3", 7),
}  # fmt: skip


def logits_of(model, x):
    with torch.no_grad():
        output = model(**x) if isinstance(x, dict) else model(x)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    build, make_input, layer, concepts = FAMILIES[name]
    model, x = ref.with_statistics(build()), make_input()
    store = ref.extract(model, x)
    assert (store.layers, store.vectors().shape) == ([layer], (2, concepts))
    np.testing.assert_allclose(store.logits, logits_of(model, x).amax(1), rtol=1e-4, atol=1e-4)

    table = pcx.check(ref.without_constants(model), x)
    main_path = table[~table["bypassed"]]
    assert len(main_path) >= 3
    np.testing.assert_allclose(main_path["share"], 1, atol=1e-3)


@pytest.mark.parametrize("name", ["densenet", "timm efficientnet", "hf vit", "hf bert", "signal"])
@pytest.mark.parametrize(
    "composite", ["epsilon_alpha2_beta1_flat", "excitation_backprop", "deconvnet"]
)
def test_other_composites_reach_the_lowest_layer(name, composite):
    build, make_input, *_ = FAMILIES[name]
    model, x = ref.with_statistics(build()), make_input()
    table = pcx.check(model, x)
    lowest = table[~table["bypassed"]]["layer"].iloc[0]
    np.testing.assert_allclose(
        np.abs(ref.vectors(model, x, lowest, composite=composite)).sum(1), 1, rtol=1e-5
    )


def test_default_layer_of_vgg16():
    model = models.VGG(
        models.vgg.make_layers([4, 4, "M", 4, 4, "M", *[4, 4, 4, "M"] * 2, 4, 4, 512, "M"]),
        init_weights=False,
    )
    model.classifier = nn.Linear(512 * 49, 3)
    assert ref.extract(model, torch.randn(1, 3, 64, 64)).layers == ["features.28"]


def test_a_bag_of_tokens():
    model = nn.Sequential(nn.EmbeddingBag(50, 8), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 2))
    table = pcx.check(ref.without_constants(model), tokens()["input_ids"])
    assert not table["bypassed"].any()
    np.testing.assert_allclose(table["share"], 1, atol=1e-3)
