import pytest
import torch
import transformers as hf
from torch import nn
from torchvision.models import detection, segmentation
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from pcx.errors import ModelError
from pcx.relevance.centres import Centres
from pcx.relevance.conditional import Propagation
from pcx.relevance.engine import Engine, one_hot
from pcx.relevance.network import Network
from pcx.relevance.operations import Call
from pcx.relevance.outputs import Candidates
from pcx.relevance.probe import behaves_as, probe_of
from pcx.relevance.sparse import sparse_pullback
from pcx.relevance.upper import UpperNetwork
from tests.dense_models import GridDetector, QueryDetector, Segmenter, block


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.rand(2, 3, 32, 48)


class Then(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model(x))


def best_target(trace):
    """Each sample's highest box, or the region where its highest class is positive."""
    scores = trace.scores.detach()
    if trace.candidates is None:
        return one_hot(trace, trace.logits.argmax(1))[..., None, None] * (scores > 0)
    flat = scores.flatten(1)
    return torch.zeros_like(flat).scatter_(1, flat.argmax(1, keepdim=True), 1).view_as(scores)


def totals(engine, x):
    """A target's relevance in the default layers, and its score."""
    layers = engine.layers.defaults()
    trace = engine.forward(x, layers)
    weights = best_target(trace)
    relevance = sum(each.totals for each in engine.concepts(trace, layers, weights))
    return relevance, (trace.scores.detach() * weights).flatten(1).sum(1)


@pytest.mark.parametrize(
    ("make", "kind", "defaults", "shared"),
    [
        (GridDetector, "boxes", ["fine.0", "coarse.0"], "stem"),
        (QueryDetector, "boxes", ["values"], "values"),
        (Segmenter, "maps", ["up.0"], "up.0"),
    ],
)
def test_a_target_is_conserved(x, make, kind, defaults, shared):
    engine = Engine(make(), x)
    assert (engine.kind, engine.n_outputs) == (kind, 3)
    assert [layer.name for layer in engine.layers.defaults()] == defaults
    assert engine.layers.last_shared_map().name == shared
    relevance, score = totals(engine, x)
    assert (score > 0).all()
    torch.testing.assert_close(relevance, score, rtol=1e-3, atol=0)
    propagation = Propagation(engine, x, {})
    heatmap = propagation.heatmap(best_target(propagation.trace), {})
    torch.testing.assert_close(heatmap.sum((1, 2)), score, rtol=1e-3, atol=0)
    by_class = propagation.conditional({"y": [1]}).sum((1, 2))
    torch.testing.assert_close(by_class, propagation.trace.logits[:, 1], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("make", "name"), [(GridDetector, "stem"), (Segmenter, "up")])
def test_conditional_heatmap_equals_gradient_times_input(x, make, name):
    model = make()
    engine = Engine(model, x)
    propagation = Propagation(engine, x, {name: engine.select([name])[0]})
    weights = best_target(propagation.trace)
    found = propagation.conditional({"y": weights, name: range(0, 12, 2)})

    def keep_even(module, args, output):
        output.register_hook(lambda gradient: gradient * (torch.arange(12) % 2 == 0)[:, None, None])

    model.get_submodule(name).register_forward_hook(keep_even)
    output = model(x.requires_grad_())
    (gradient,) = torch.autograd.grad(getattr(output, "logits", output), x, weights)
    assert found.any()
    torch.testing.assert_close(found, (gradient * x).sum(1), rtol=1e-3, atol=1e-6)


def test_attention_shows_where_a_box_is_read(x):
    engine = Engine(GridDetector(), x)
    layers = engine.select(["fine", "coarse"])
    trace = engine.forward(x, layers)
    weights = torch.zeros_like(trace.scores)
    weights[:, 0, 1] = 1
    fine, coarse = engine.concepts(trace, layers, weights)
    assert fine.attention[0].nonzero().flatten().tolist() == [0, 1, 12, 13]
    assert not coarse.attention.any()
    assert not trace.candidates.boxes.requires_grad
    with pytest.raises(ModelError, match="do not fit"):
        engine.concepts(trace, layers, weights[:, :5])


@pytest.mark.parametrize("composite", ["epsilon_plus_flat", "input_x_gradient", "max_activation"])
@pytest.mark.parametrize("make", [GridDetector, Segmenter])
def test_other_composites(x, make, composite):
    relevance, _ = totals(Engine(make(), x, composite), x)
    assert (relevance > 0).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c._replace(boxes=c.boxes[..., :2]), "Candidates.boxes must have the shape"),
        (lambda c: c._replace(logits=c.logits[..., 0]), "Candidates.logits must be floats"),
        (lambda c: c._replace(confidence=c.logits[..., 0]), "Candidates.confidence must have"),
        (lambda c: c._replace(boxes=list(c.boxes)), "Candidates.boxes must be a tensor"),
        (lambda c: c._replace(logits=c.logits - c.logits.mean()), "other samples"),
        (lambda c: [{"boxes": boxes} for boxes in c.boxes], "pcx.Candidates"),
    ],
)
def test_wrong_candidates_are_refused(x, change, message):
    with pytest.raises(ModelError, match=message):
        Engine(Then(GridDetector(), change), x)


def test_any_operation_may_make_boxes_and_one_class_stays_one(x):
    def change(c):
        return Candidates(c.boxes * c.logits.exp().sin(), c.logits, c.logits.erf().abs())

    engine = Engine(Then(GridDetector(classes=1), change), x)
    assert (engine.kind, engine.n_outputs) == ("boxes", 1)
    torch.testing.assert_close(*totals(engine, x))


@pytest.mark.parametrize(
    ("classes", "end"),
    [(3, nn.Softmax(1)), (3, nn.LogSoftmax(1)), (3, torch.sigmoid_), (1, nn.Sigmoid())],
)
def test_a_segmenters_probabilities_are_undone(x, classes, end):
    model = Segmenter(classes)
    logits = model(x) if classes > 1 else torch.cat([-model(x), model(x)], 1)
    engine = Engine(Then(model, end), x)
    for count in (2, 1):
        trace = engine.forward(x[:count], engine.layers.defaults())
        torch.testing.assert_close(trace.scores, logits[:count])


def test_maps_made_from_probabilities_are_refused(x):
    model = Then(Segmenter(), lambda z: nn.functional.interpolate(z.sigmoid(), scale_factor=2))
    with pytest.raises(ModelError, match="computed from probabilities"):
        Engine(model, x)


def test_which_outputs_are_maps(x):
    both = Then(Segmenter(), lambda z: (z, z.mean((2, 3))))
    assert Engine(both, x).kind == "flat"
    assert Engine(both, x, output=0).kind == "maps"
    named = Then(Segmenter(), lambda z: {"aux": 2 * z, "out": z})
    assert Engine(named, x).network.output == "out"
    assert Engine(named, x, output="aux").network.output == "aux"


def test_a_large_example_is_cropped_unless_the_model_refuses():
    large = torch.rand(1, 3, 264, 360)
    model = GridDetector()
    engine = Engine(model, large)
    assert engine.is_cropped
    torch.testing.assert_close(*totals(engine, large))
    probe = probe_of(engine, large)
    assert probe["tensors"][""]["shape"] == [2, 3, 192, 320]
    assert behaves_as(Network(model.requires_grad_(False), "input_x_gradient", None), probe)
    assert not behaves_as(Network(GridDetector().requires_grad_(False), "epsilon", None), probe)
    fixed = Then(model, lambda c: c._replace(logits=c.logits + torch.zeros(66 * 90 + 33 * 45, 1)))
    assert not Engine(fixed, large).is_cropped


def pyramid(extra=None):
    body = nn.Sequential(block(3, 8), block(8, 8), block(8, 16))
    return BackboneWithFPN(body, {"1": "0", "2": "1"}, [8, 16], 32, extra)


def anchors(levels, ratios=(0.5, 1.0)):
    return AnchorGenerator([(8 * 2**level,) for level in range(levels)], [ratios] * levels)


SIZE = {"min_size": 64, "max_size": 128}


def retinanet():
    backbone = pyramid(LastLevelP6P7(32, 32))
    return detection.RetinaNet(backbone, 4, anchor_generator=anchors(4), score_thresh=0, **SIZE)


def fcos():
    return detection.FCOS(pyramid(), 4, anchor_generator=anchors(3, (1.0,)), score_thresh=0, **SIZE)


def ssd():
    backbone = pyramid()
    backbone.out_channels = [32] * 3
    return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]] * 3), (64, 64), 4)


def rcnn(family=detection.FasterRCNN, **options):
    return family(
        pyramid(),
        rpn_anchor_generator=anchors(3),
        rpn_pre_nms_top_n_test=30,
        box_head=TwoMLPHead(32 * 49, 16),
        box_predictor=FastRCNNPredictor(16, 4),
        box_detections_per_img=10,
        **SIZE,
        **options,
    )


def mask_rcnn():
    return rcnn(detection.MaskRCNN, mask_predictor=nn.Conv2d(256, 4, 1))


@pytest.mark.parametrize("make", [retinanet, fcos, ssd, rcnn, mask_rcnn])
def test_torchvision_detectors_give_their_own_detections(x, make):
    model = make().eval()
    for parameter in model.parameters():  # as initialised, all scores are nearly equal
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    engine = Engine(model, x)
    layers = engine.layers.defaults()
    assert len(layers) > 1
    assert all(len(layer.shape) == 4 and layer.concepts == 32 for layer in layers)
    boxes, logits, confidence = engine.forward(x, layers).candidates
    with torch.no_grad():
        expected = model(list(x))
    for sample, own in enumerate(expected):
        places, classes = confidence[sample].nonzero(as_tuple=True)
        scores, order = confidence[sample, places, classes].sort(descending=True)
        places, classes = places[order], classes[order]
        corners = boxes[sample, places] if boxes.ndim == 3 else boxes[sample, places, classes]
        assert len(scores) > 0
        torch.testing.assert_close(scores, own["scores"])
        nearest = torch.cdist(own["boxes"], corners, p=1) + (own["labels"][:, None] != classes)
        assert nearest.amin(1).max() < 1e-2
        if make is not fcos:  # whose confidence includes the centreness
            chances = logits.sigmoid() if make is retinanet else logits.softmax(-1)
            torch.testing.assert_close(chances[sample, places, classes], scores)
    assert totals(engine, x)[0].all()
    assert Propagation(engine, x, {}).conditional({"y": [1]}).any()


def test_torchvision_segmenter(x):
    model = segmentation.lraspp_mobilenet_v3_large(weights=None, weights_backbone=None).eval()
    engine = Engine(model, x)
    assert (engine.kind, engine.n_outputs) == ("maps", 21)
    assert all(layer.concepts != 21 for layer in engine.layers.defaults())
    torch.testing.assert_close(engine.forward(x, []).scores, model(x)["out"])


SMALL = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_queries": 7,
    "num_labels": 3,
}
BACKBONE = {"embedding_size": 8, "hidden_sizes": [8, 12, 16], "depths": [1, 1, 1]}


def test_detr_gives_its_own_detections(x):
    backbone = hf.ResNetConfig(**BACKBONE, out_features=["stage2"])
    model = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, **SMALL)).eval()
    mask = torch.ones(2, 32, 48, dtype=torch.long)
    mask[1, 24:] = 0
    inputs = {"pixel_values": x, "pixel_mask": mask}
    engine = Engine(model, inputs)
    assert engine.layers.default().name.startswith("model.encoder")
    assert engine.select(["model.decoder"])[0].shape == (2, 7, 32)
    boxes, logits, confidence = engine.forward(inputs, engine.layers.defaults()).candidates
    output = model(**inputs)
    torch.testing.assert_close(logits, output.logits[..., :3] - output.logits[..., 3:])
    processor = hf.DetrImageProcessor()
    for sample, own in enumerate(
        processor.post_process_object_detection(output, 0, [(32, 48), (24, 48)])
    ):
        torch.testing.assert_close(boxes[sample], own["boxes"])
        torch.testing.assert_close(confidence[sample].sum(1), own["scores"])
        assert torch.equal(confidence[sample].argmax(1), own["labels"])
    assert Propagation(engine, inputs, {}).conditional({"y": [1]}).any()


def test_rt_detr(x):
    config = hf.RTDetrConfig(
        backbone_config=hf.RTDetrResNetConfig(**BACKBONE, out_indices=[1, 2, 3]),
        encoder_hidden_dim=32,
        encoder_in_channels=[8, 12, 16],
        decoder_in_channels=[32] * 3,
        feat_strides=[4, 8, 16],
        initializer_range=0.2,
        **SMALL,
    )
    model = hf.RTDetrForObjectDetection(config).eval()
    engine = Engine(model, x)
    layers = engine.layers.defaults()
    assert [layer.positions for layer in layers] == [96, 24, 6]
    confidence = engine.forward(x, layers).candidates.confidence
    torch.testing.assert_close(confidence, model(x).logits.sigmoid(), atol=1e-4, rtol=1e-3)
    assert totals(engine, x)[0].all()


def test_centres_make_a_classifier_of_an_embedding(x):
    body = nn.Sequential(block(3, 8), nn.AdaptiveAvgPool2d(1))
    model = Then(body, lambda z: {"other": z[:, :2], "pooler_output": z})
    head = Centres(torch.rand(4, 8), torch.rand(4))
    unit = nn.functional.normalize(body(x).flatten(1))
    logits = unit @ head.weight.T + head.bias
    engine = Engine(model, x, head=head)
    assert (engine.kind, engine.n_outputs, engine.network.output) == ("flat", 4, "pooler_output")
    layer = engine.layers.default()
    trace = engine.forward(x, [layer])
    torch.testing.assert_close(trace.last_dense[0], unit)
    (scores,) = engine.concepts(trace, [layer], one_hot(trace, torch.tensor([2, 2])))
    torch.testing.assert_close(scores.totals, logits[:, 2] - head.bias[2])
    assert scores.attention is None
    again = Network(engine.network.model, "epsilon", engine.network.output, head)
    upper = UpperNetwork(model, engine, layer, x)
    for found in (
        trace.logits,
        again.plain_output(x),
        again.infer(x),
        upper.edited(x, torch.clone),
    ):
        torch.testing.assert_close(found, logits)
    with pytest.raises(ModelError, match="centres have 5"):
        Engine(model, x, head=Centres(torch.rand(4, 5), torch.rand(4)))


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (3, 2), "stride": (2, 3), "padding": (2, 0), "dilation": (2, 1)},
        {"kernel_size": 1, "padding": 2, "groups": 2},
    ],
)
def test_skipping_zeros_leaves_a_convolutions_gradient_as_it_is(settings):
    conv = nn.Conv2d(4, 6, **settings).requires_grad_(False)
    x = torch.randn(3, 4, 10, 12, requires_grad=True)
    y = conv(x)
    arguments = (x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    pullback = sparse_pullback(Call(torch.conv2d, arguments, {}))
    for place in (..., slice(0), (1, 2, 0, 0), (2, 0, -1, -1), ([0, 2], 3, [1, 3], [2, 1])):
        signal = torch.zeros_like(y)
        signal[place] = torch.randn_like(y)[place]
        (expected,) = torch.autograd.grad(y, x, signal, retain_graph=True)
        torch.testing.assert_close(pullback(signal), expected)


def test_a_proposals_relevance_equals_gradient_times_activation(x):
    model = rcnn().eval()
    found = []
    for composite in ("epsilon", "input_x_gradient"):  # the second has torch's own roi_align
        engine = Engine(model, x, composite)
        found.append(totals(engine, x))
    (relevance, score), (scaled, _) = found
    torch.testing.assert_close(relevance * score, scaled, rtol=1e-3, atol=1e-7)


def test_frozen_batch_norm_is_folded_in_the_copy_alone(x):
    model = GridDetector()
    norm = FrozenBatchNorm2d(8, eps=0.1)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 1.5)
    model.stem[0].insert(1, norm)
    engine = Engine(model, x)
    for size in (32, 24):
        trace = engine.forward(x[:, :, :size], engine.layers.defaults())
        torch.testing.assert_close(trace.scores, model(x[:, :, :size]).logits)
    assert len(engine.network.folds._active) == 1
    assert "forward" not in vars(norm)


def test_stacked_queries_are_no_map(x):
    backbone = hf.ResNetConfig(**BACKBONE, out_features=["stage1", "stage2"])
    config = hf.DeformableDetrConfig(backbone_config=backbone, num_feature_levels=2, **SMALL)
    engine = Engine(hf.DeformableDetrForObjectDetection(config), x)
    assert engine.layers.default().positions == 96 + 24


def test_proposals_in_half_precision(x):
    assert totals(Engine(rcnn(), x, precision="bfloat16"), x)[0].all()
