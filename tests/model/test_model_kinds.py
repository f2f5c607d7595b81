"""Detectors, segmenters, backbones and CLIP load by name, as their libraries would run them."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from torch.nn import functional
from torchvision import models
from torchvision.models.detection._utils import overwrite_eps
from torchvision.ops import FrozenBatchNorm2d

import pcx
from pcx.errors import DataError, ModelError
from pcx.model import timm_models
from pcx.model.loading import class_names_in
from pcx.model.processors import from_image_processor
from pcx.model.zero_shot import can_read_text, text_centres
from tests.stand_ins import word_pieces

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 1}
VIT = TOWER | {"image_size": 16, "patch_size": 8}
LABELS = {"id2label": {0: "cat", 1: "dog, hound"}}
PIXELS = torch.rand(2, 3, 16, 16)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models._api, "load_state_dict_from_url", None)
    with torch.no_grad():
        yield


def published(model, processor=None):
    """A folder stands in for the hub's repository."""
    model.save_pretrained("me/net")
    (processor or hf.ViTImageProcessor(size={"height": 16, "width": 16})).save_pretrained("me/net")
    return model.eval()


def saved(model):
    torch.save(model.eval().state_dict(), "w.pt")
    return "w.pt"


def photo(size):
    noise = np.random.default_rng(1).integers(0, 256, (30, 30, 3), np.uint8)
    return Image.fromarray(noise).resize(size)


def detr(**labels):
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 3}
    sizes |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, **sizes, **labels))


def segformer(**labels):
    sizes = {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [8], "decoder_hidden_size": 8}
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(sr_ratios=[1], **sizes, **labels))


@pytest.mark.parametrize(("build", "family"), [(detr, "Detr"), (segformer, "Segformer")])
def test_detectors_and_segmenters_of_transformers(build, family):
    model = published(build(**LABELS), getattr(hf, f"{family}ImageProcessor")())
    found = pcx.load_model("me/net")
    assert type(found) is type(model)
    torch.testing.assert_close(found(PIXELS).logits, model(PIXELS).logits)
    assert class_names_in(found) == class_names_in(model) == ["cat", "dog, hound"]

    tuned = build(num_labels=4)
    found = pcx.load_model("me/net", saved(tuned))
    torch.testing.assert_close(found(PIXELS).logits, tuned(PIXELS).logits)
    assert class_names_in(found) is None


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Detr", {"size": {"shortest_edge": 80, "longest_edge": 133}}),
        ("Detr", {"do_resize": False}),
        ("RTDetr", {}),
        ("Segformer", {}),
        ("MobileViT", {"do_center_crop": False}),
    ],
)
def test_preprocessing_of_whole_images(family, settings):
    processor = getattr(hf, f"{family}ImageProcessor")(**settings)
    preprocessing = from_image_processor(processor, may_crop=False)
    for image in map(photo, ((320, 240), (111, 333), (500, 97), (260, 260))):
        expected = processor(image, return_tensors="pt")["pixel_values"][0]
        assert (preprocessing(image) - expected).abs().mean() < 0.01 * expected.std()


def test_a_segmenter_is_never_cropped_and_padding_is_refused():
    processor = hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=64)
    assert from_image_processor(processor, may_crop=False).geometry((300, 100)) == ((64, 64), 0, 0)
    size = {"shortest_edge": 40, "longest_edge": 64}
    processor = hf.DetrImageProcessor(size=size, pad_size={"height": 64, "width": 64})
    with pytest.raises(ModelError, match="cannot reproduce"):
        from_image_processor(processor, may_crop=False)


def test_a_backbone_gets_a_head_only_from_weights():
    model = published(hf.Dinov2Model(hf.Dinov2Config(**VIT)))
    for found in (pcx.load_model("me/net"), pcx.load_model("me/net", saved(model))):
        assert type(found) is hf.Dinov2Model
        torch.testing.assert_close(found(PIXELS).pooler_output, model(PIXELS).pooler_output)
        assert class_names_in(found) is None
        assert not can_read_text(found)
    tuned = hf.Dinov2ForImageClassification(hf.Dinov2Config(**VIT, num_labels=3))
    found = pcx.load_model("me/net", saved(tuned))
    torch.testing.assert_close(found(PIXELS).logits, tuned(PIXELS).logits)


def test_no_layer_is_left_random():
    model = published(hf.ViTModel(hf.ViTConfig(**VIT), add_pooling_layer=False))
    token = model(PIXELS).last_hidden_state[:, 0]
    torch.testing.assert_close(pcx.load_model("me/net")(PIXELS).pooler_output, token)
    for architectures, message in ((None, "random"), (["DPTForDepthEstimation"], "FILE.py")):
        model.config.architectures = architectures
        model.config.save_pretrained("me/net")
        with pytest.raises(ModelError, match=message):
            pcx.load_model("me/net")


def test_a_sentence_encoder_averages_its_tokens(monkeypatch):
    model, tokenizer = published(hf.BertModel(hf.BertConfig(**TOWER))), word_pieces()
    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    steps = [{"type": f"models.{kind}", "path": kind} for kind in ("Transformer", "Pooling")]
    Path("me/net/modules.json").write_text(json.dumps(steps))
    Path("me/net/Pooling").mkdir()
    Path("me/net/Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    with pytest.raises(ModelError, match="mean pooling"):
        pcx.load_model("me/net")
    Path("me/net/Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    found = pcx.load_model("me/net")
    alone = model(**tokenizer(["the film"], return_tensors="pt")).last_hidden_state.mean(1)
    padded = found(**found.preprocessing(["the film", "what a dull plot"]))
    torch.testing.assert_close(padded[:1], alone)


def assert_zero_shot(found, pixels, logits):
    weight, bias = text_centres(found, ["dull_plot", "film"])
    mine = functional.linear(functional.normalize(found(pixels)), weight, bias)
    torch.testing.assert_close(mine, logits - logits.mean(1, keepdim=True), atol=1e-4, rtol=0)


PROMPTS = ["a photo of a dull plot.", "a photo of a film."]


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_two_towers_of_transformers(family, monkeypatch):
    text = TOWER | {"max_position_embeddings": 12, "eos_token_id": 3}
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=VIT)
    model, tokenizer = getattr(hf, f"{family}Model")(config), word_pieces()
    model.logit_scale.fill_(3)
    published(model)
    found = pcx.load_model("me/net")
    assert not any("text" in key for key in found.state_dict())
    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    tokens = tokenizer(PROMPTS, padding="max_length", max_length=12, return_tensors="pt")
    assert_zero_shot(found, PIXELS, model(tokens["input_ids"], PIXELS).logits_per_image)
    for names in (["dog"], "dog", ["dog", " "], ["hot_dog", "Hot dog"]):
        with pytest.raises(DataError):
            text_centres(found, names)

    tuned = pcx.load_model("me/net", saved(model))
    torch.testing.assert_close(tuned(PIXELS), found(PIXELS))
    with pytest.raises(ModelError, match="no text tower"):
        text_centres(tuned, ["cat", "dog"])


def test_a_clip_of_timm_equals_that_of_open_clip(monkeypatch):
    vision = {"image_size": 64, "patch_size": 32, "width": 64, "layers": 1}
    text = {"width": 32, "heads": 2, "layers": 1}
    clip = open_clip.CLIP(512, vision, text, quick_gelu=True).eval()
    create, file = timm.create_model, saved(clip)

    def small(name, pretrained_cfg_overlay, **options):
        sizes = {"img_size": 64, "embed_dim": 64, "depth": 1, "num_heads": 1}
        return create(name, pretrained_cfg_overlay={"file": file}, **options, **sizes)

    monkeypatch.setattr(timm, "create_model", small)
    monkeypatch.setattr(open_clip, "create_model", lambda _: clip)
    settings = {"embed_dim": 512, "text_cfg": text}
    monkeypatch.setattr(timm_models, "open_clip_config", lambda _: settings)
    found, pixels = (
        pcx.load_model("timm/vit_base_patch32_clip_224.openai"),
        torch.randn(2, 3, 64, 64),
    )
    torch.testing.assert_close(found(pixels), clip.encode_image(pixels), atol=1e-5, rtol=0)
    assert found.preprocessing.resize == 224
    assert_zero_shot(found, pixels, clip.get_logits(pixels, open_clip.tokenize(PROMPTS))[0])


@pytest.mark.parametrize(
    "name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_fpn"]
)
def test_detectors_of_torchvision(name):
    tuned = models.get_model(name, weights_backbone=None, num_classes=3)
    found = pcx.load_model(name, saved(tuned))
    torch.testing.assert_close(found.state_dict(), tuned.state_dict())
    image = photo((50, 30))
    expected = models.get_model_weights(name).DEFAULT.transforms()(image)
    torch.testing.assert_close(found.preprocessing(image), expected)


def test_a_detector_that_was_tuned_from_coco_has_no_epsilon():
    tuned = models.detection.retinanet_resnet50_fpn(weights_backbone=None, num_classes=3)
    tuned.backbone.body.bn1 = FrozenBatchNorm2d(64)
    tuned.backbone.body.bn1.running_var.fill_(1e-5)
    overwrite_eps(tuned, 0.0)
    state = tuned.eval().state_dict()
    torch.save({key: state[key] for key in state if "num_batches" not in key}, "w.pt")
    with pytest.warns(UserWarning, match="epsilon"):
        found = pcx.load_model("retinanet_resnet50_fpn", "w.pt")
    maps = torch.randn(1, 64, 2, 2)
    torch.testing.assert_close(found.backbone.body.bn1(maps), tuned.backbone.body.bn1(maps))


def test_segmenters_of_torchvision():
    name = "deeplabv3_mobilenet_v3_large"
    tuned = models.get_model(name, weights_backbone=None, aux_loss=True)
    tuned.classifier[4] = torch.nn.Conv2d(256, 3, 1)
    found = pcx.load_model(name, saved(tuned))
    torch.testing.assert_close(found(PIXELS), tuned(PIXELS))

    found, image = pcx.load_model("lraspp_mobilenet_v3_large", pretrained=False), photo((70, 30))
    expected = models.get_model_weights(name).DEFAULT.transforms()(image)
    torch.testing.assert_close(found.preprocessing(image), expected)
