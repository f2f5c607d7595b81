"""Conditional heatmaps and the reference index beside zennit-crp, and other times."""

import contextlib
import copy
import io
import tempfile

import torch
from common import arguments, cached, forward_pass, peer_epsilon, photos, seconds, torchvision_model
from crp.attribution import CondAttribution
from crp.concepts import ChannelConcept
from crp.visualization import FeatureVisualization
from zennit.composites import EpsilonPlusFlat
from zennit.torchvision import ResNetCanonizer

import pcx


def heatmaps(model, x):
    conditions = [{"y": [0], "layer4": [concept]} for concept in range(16)]
    ours, peer = pcx.CRP(model), CondAttribution(copy.deepcopy(model))

    def theirs():
        composite = EpsilonPlusFlat(canonizers=[ResNetCanonizer()])
        list(peer.generate(x.clone().requires_grad_(), conditions, composite, verbose=False))

    time = seconds({"pcx": lambda: ours.heatmaps(x, conditions), "peer": theirs}, 5)
    print(f"16 heatmaps: {time['pcx']:.2f} s, {time['peer'] / time['pcx']:.1f}x zennit-crp")


def reference_index(model, x):
    labels = torch.cat(forward_pass(model, x)).argmax(1)
    dataset, peer = torch.utils.data.TensorDataset(x, labels), CondAttribution(copy.deepcopy(model))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        index = FeatureVisualization(peer, dataset, {"layer4": ChannelConcept()}, path=folder)
        jobs = {
            "pcx": lambda: pcx.export_crp(pcx.extract(model, dataset, progress=False), folder),
            "peer": lambda: index.run(peer_epsilon(), 0, len(x), batch_size=16),
        }
        time = seconds(jobs, 1)
    print(f"Reference index: {time['pcx']:.1f} s, {time['peer'] / time['pcx']:.1f}x zennit-crp")


def report(options):
    name = "timm/resnet18.tv_in1k"
    run = pcx.PCX(pcx.load_model(name), store=cached(options, name, "train"), progress=False)
    run.fit(options.data / "imagenette/train").concepts.factors.fit_all()
    with tempfile.TemporaryDirectory() as folder:
        print(f"report: {seconds({'': lambda: run.report(folder)}, 1)['']:.0f} s")


if __name__ == "__main__":
    options = arguments(__doc__)
    model, x = torchvision_model("resnet18"), photos(options.data / "imagenette/train", 192)
    heatmaps(model, x[:1])
    reference_index(model, x)
    report(options)
