"""Checkpoints load as training wrote them, and preprocessing equals the model's own."""

import argparse
import datetime
import enum
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune
from torchvision import models

import pcx
from pcx.data.preprocessing import from_timm_config
from pcx.errors import ModelError
from pcx.model.checkpoints import read_weights
from pcx.model.processors import from_image_processor
from pcx.model.weights import with_weights

pytestmark = pytest.mark.filterwarnings("error:.*not used")


class AttributeDict(dict):
    """Like Lightning's hyper-parameters."""


class Stage(enum.Enum):
    FIT = "fit"


def network(seed, *more):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), *more)
    return nn.ModuleDict({"body": body, "head": nn.Linear(5, 3)})


def under(prefix, seed=1):
    return {prefix + key: value for key, value in network(seed).state_dict().items()}


def loaded(tmp_path, checkpoint, pick="", model=None, **options):
    torch.save(checkpoint, tmp_path / "w.ckpt", **options)
    path = Path(f"{tmp_path}/w.ckpt{pick}")
    return with_weights(model or network(0), read_weights(path), path, "net").state_dict()


LOSS = {"criterion.weight": torch.ones(3), "val_acc.tp": torch.zeros(3, 3)}
OBJECTS = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs"), device=torch.device("cpu")),
    "best": np.float64(0.9),
    "history": np.arange(3),
    "hyper_parameters": AttributeDict(act=nn.ReLU, loss=nn.NLLLoss(torch.ones(3)), r=range(3)),
    "callbacks": {Stage.FIT: datetime.timedelta(1), "make": functools.partial(network, 1)},
}


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"epoch": 3, "state_dict": under("model.") | LOSS},
        {"state_dict": under("") | LOSS},
        {"net": under("module._orig_mod.")},
        {"run": {"weights": under("_orig_mod.module.model.net.")}},
        {key.replace("body.", "body._orig_mod."): value for key, value in under("m.").items()},
        {key.replace("body.", "body.module."): value for key, value in under("").items()},
        {"state_dict": under("model.") | under("ema.module.") | {"ema.n_averaged": torch.ones(1)}},
        {"model": under(""), "optimizer": {"state": {0: {"exp_avg": torch.ones(5, 4)}}}},
        {"state_dict": under("model."), **OBJECTS},
    ],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_training_checkpoints_load(tmp_path, checkpoint, is_zip):
    found = loaded(tmp_path, checkpoint, _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(dict(found), under(""), rtol=0, atol=0)


def test_a_wrapped_model_takes_plain_weights(tmp_path):
    found = loaded(tmp_path, under("model."), model=nn.DataParallel(network(0)))
    torch.testing.assert_close(dict(found), under("module."), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("checkpoint", "student", "teacher"),
    [
        ({"state_dict": under("net.") | under("ema.", 2)}, "state_dict.net", "state_dict.ema"),
        ({"model": under(""), "model_ema": under("", 2)}, "model", "model_ema"),
        (under("") | under("teacher.", 2), "", "teacher"),
    ],
)
def test_several_networks_are_named_and_can_be_picked(tmp_path, checkpoint, student, teacher):
    with pytest.raises(ModelError, match="several") as refusal:
        loaded(tmp_path, checkpoint)
    for prefix, seed in ((student, 1), (teacher, 2)):
        assert repr(prefix) in str(refusal.value)
        found = loaded(tmp_path, checkpoint, f":{prefix}")
        torch.testing.assert_close(dict(found), under("", seed), rtol=0, atol=0)
    with pytest.raises(ModelError, match="No key"):
        loaded(tmp_path, checkpoint, ":other")


def test_layers_are_never_dropped_in_silence(tmp_path):
    deeper = network(1, nn.Linear(5, 5)).state_dict()
    for checkpoint in (deeper, under("m.") | {"m.neck.weight": torch.ones(5)}):
        with pytest.raises(ModelError, match=r"(?s)does not fit.*Unexpected"):
            loaded(tmp_path, checkpoint)
    with pytest.warns(UserWarning, match=r"projection\.weight"):
        loaded(tmp_path, under("backbone.") | {"projection.weight": torch.ones(3, 3)})


def test_no_code_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ModelError, match="mkdir"):
        loaded(tmp_path, {"state_dict": under(""), "args": MakesFolder()})
    assert not (tmp_path / "made").exists()
    with pytest.raises(ModelError, match="state_dict"):
        loaded(tmp_path, network(1))


def test_the_number_of_classes_is_that_of_the_head(tmp_path):
    model, x = timm.create_model("test_resnet", num_classes=7).eval(), torch.rand(1, 3, 32, 32)
    state = {f"net.{key}": value for key, value in model.state_dict().items()}
    save_file(state | {"val_confusion.matrix": torch.ones(2, 2)}, tmp_path / "w.safetensors")
    assert torch.equal(pcx.load_model("timm/test_resnet", tmp_path / "w.safetensors")(x), model(x))


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_fine_tuned_inception_networks(tmp_path, name):
    # As the pretrained builders return them: GoogLeNet has lost its auxiliary heads.
    options = {"transform_input": True, "init_weights": False, "aux_logits": name != "googlenet"}
    model, x = models.get_model(name, **options).eval(), torch.randn(1, 3, 75, 75)
    model.fc = nn.Linear(model.fc.in_features, 3)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    with pytest.warns(UserWarning, match="transform_input"):
        again = pcx.load_model(name, tmp_path / "w.pt")
    assert again.transform_input
    assert again.state_dict().keys() == model.state_dict().keys()
    assert torch.equal(again(x), model(x))


def photos():
    noise = Image.fromarray(np.random.default_rng(1).integers(0, 256, (90, 90, 3), np.uint8))
    return [noise.resize(size) for size in ((320, 240), (250, 333), (301, 240), (260, 260))]


def assert_reproduces(preprocessing, processor):
    for photo in photos():
        expected = processor(photo, return_tensors="pt")["pixel_values"][0].float()
        assert (preprocessing(photo) - expected).abs().mean() < 0.01 * expected.std()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((name, {}) for name in ("MobileViT", "EfficientNet", "PoolFormer", "Levit", "Perceiver")),
        *((name, {}) for name in ("ViT", "DeiT", "Bit", "ConvNext", "MobileNetV2", "CLIP")),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"do_center_crop": True, "resample": 0}),
        ("ViT", {"do_rescale": False}),
        ("ViT", {"do_normalize": False}),
    ],
)
def test_hugging_face_preprocessing(family, settings):
    processor = getattr(hf, f"{family}ImageProcessor")(**settings)
    assert_reproduces(from_image_processor(processor), processor)


def test_a_wrapped_timm_model():
    processor = hf.TimmWrapperImageProcessor(timm.get_pretrained_cfg("resnet18").to_dict())
    assert_reproduces(from_image_processor(processor), processor)


def test_a_processor_that_cannot_be_reproduced_is_refused():
    class Mirroring(hf.ViTImageProcessor):
        def __call__(self, image, **options):
            return super().__call__(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), **options)

    for processor in (Mirroring(), hf.ViTImageProcessor(do_resize=False)):
        with pytest.raises(ModelError, match="cannot reproduce"):
            from_image_processor(processor)


def test_a_hugging_face_model_loads_without_the_conversion_service(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    hf.ResNetForImageClassification(config).save_pretrained("me/net")
    processor = hf.ConvNextImageProcessor(size={"shortest_edge": 64})
    processor.save_pretrained("me/net")
    load, seen = hf.AutoModelForImageClassification.from_pretrained, []

    def watched(*arguments, **options):
        seen.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
        return load(*arguments, **options)

    monkeypatch.setattr(hf.AutoModelForImageClassification, "from_pretrained", watched)
    assert_reproduces(pcx.load_model("me/net").preprocessing, processor)
    assert seen == ["1"]
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("size", [(64, 64), (50, 71)])
def test_timm_preprocessing(crop_mode, crop_pct, size):
    config = {"input_size": (3, *size), "crop_mode": crop_mode, "crop_pct": crop_pct}
    config |= {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4), "interpolation": "bicubic"}
    transform = timm.data.create_transform(**config)
    for photo in photos():
        torch.testing.assert_close(from_timm_config(config)(photo), transform(photo))


@pytest.mark.parametrize(
    ("pack", "pick"),
    [(list, "1"), (lambda s: dict(enumerate(s)), "1"), (lambda s: {"models": s}, "models.1")],
)
def test_state_dicts_in_a_list_or_under_numbers(pack, pick, tmp_path):
    folds = under("", 1), under("", 2)
    torch.testing.assert_close(loaded(tmp_path, pack(folds[:1])), folds[0])
    with pytest.raises(ModelError, match=f"several networks.*'{pick}'"):
        loaded(tmp_path, pack(folds))
    torch.testing.assert_close(loaded(tmp_path, pack(folds), f":{pick}"), folds[1])


def test_a_pruned_state_dict_fits_the_plain_model_and_the_pruned_one(tmp_path):
    def pruned(seed):
        model = network(seed)
        prune.l1_unstructured(model["body"][0], "weight", 0.5)
        return model

    trained = pruned(1)
    state = {key: value.clone() for key, value in trained.state_dict().items()}
    torch.testing.assert_close(loaded(tmp_path, state, model=pruned(0)), state)
    prune.remove(trained["body"][0], "weight")
    torch.testing.assert_close(loaded(tmp_path, {"model": state}), trained.state_dict())
