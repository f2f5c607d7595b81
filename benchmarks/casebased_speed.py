"""Inference, explanation and perturbation against CaBRNet, and the cost of each head."""

import itertools
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from cabrnet.core.evaluation.local_perturbation_analysis import analyze
from cabrnet.core.visualization.visualizer import SimilarityVisualizer
from common import arguments, seconds, torchvision_model
from PIL import Image
from torch.utils.data import DataLoader, Subset

from pcx import Preprocessing, casebased, evaluation
from pcx.casebased.training.plan import Epoch
from pcx.data.layouts import open_split
from pcx.evaluation.explanations.faithfulness import PERTURBATIONS
from pcx.interpretation import Patches

sys.path.append(str(Path(__file__).parents[1]))
from tests import cabrnet_models

PEER_NAMES = {
    "upsampling": "cubic_upsampling",
    "backprop": "saliency",
    "smoothgrad": "smoothgrad",
    "prp": "prp",
}


def tree_inference(folder):
    config = cabrnet_models.architecture("ProtoTree", 200)
    peer, x = cabrnet_models.build(config), torch.randn(1, 3, 224, 224)
    model = casebased.load_checkpoint(cabrnet_models.save(peer, config, folder))
    jobs = {
        "CaBRNet": lambda: peer(x),
        "call": lambda: model(x),
        "predict": lambda: model.predict(x),
    }
    with torch.no_grad():
        report("ProtoTree, one image", seconds(jobs, 31))


def visualiser(peer, localisation):
    location = None if localisation == "upsampling" else "max"
    params = {"location": location, "normalize": True}
    config = {
        "attribution": {"type": PEER_NAMES[localisation], "params": params},
        "view": {"type": "bbox_to_percentile", "params": {"percentile": 0.7}},
    }
    return SimilarityVisualizer.build_from_config(config, peer)


def projected_pair(options, folder):
    """One ProtoPNet with 10 prototypes for each of 20 birds, in both tools."""
    torch.save(torchvision_model("resnet18").state_dict(), weights := folder / "r18.pt")
    config = cabrnet_models.architecture("ProtoPNet", 20, weights=weights)
    peer = cabrnet_models.build(config)
    some = Subset(open_split(options.data / "cub20", "train", Preprocessing()), range(0, 600, 3))
    peer.project(DataLoader(some, 20), device="cpu")
    return peer, casebased.load_checkpoint(cabrnet_models.save(peer, config, folder), some)


def perturbation_analysis(peer, model, images):
    viewer = visualiser(peer, "backprop")
    changes = {name: {"type": name} for name in PERTURBATIONS}

    def by_cabrnet():
        return [
            analyze(peer, x, 0, model.preprocessing, viewer, "cpu", changes, 10) for x in images
        ]

    def by_pcx():
        return evaluation.perturbation(Patches(model, "backprop").explain(images), units=10)

    report("Perturbation of 4 images", seconds({"CaBRNet": by_cabrnet, "pcx": by_pcx}))


def explanation(options, folder):
    peer, model = projected_pair(options, folder)
    files = [file for file, _ in open_split(options.data / "cub20", "test", None).samples]
    images = [Image.open(file).convert("RGB").resize((224, 224)) for file in files[:400:100]]
    perturbation_analysis(peer, model, images)
    image = images[0]
    x = model.preprocessing(image)
    for j in range(peer.num_prototypes):  # CaBRNet draws these once, beforehand
        image.save(folder / f"prototype_{j}.png")
    for localisation in PEER_NAMES:
        viewer = visualiser(peer, localisation)

        def peer_maps(viewer=viewer):
            found = peer.explain(
                image, model.preprocessing, viewer, device="cpu", disable_rendering=True
            )
            return [viewer(image, x, j, "cpu") for j, _, _ in found]

        def peer_file(viewer=viewer):
            places = {"prototype_dir": str(folder), "output_dir": str(folder), "exist_ok": True}
            peer.explain(
                image, model.preprocessing, viewer, **places, output_format="png", device="cpu"
            )

        def pcx_maps(localisation=localisation):
            return model.explain(image, localisation=localisation)

        def pcx_file():
            pcx_maps().plot().savefig(folder / "pcx.png")
            plt.close()

        assert len(pcx_maps().shown) == len(peer_maps()) == 10
        pcx_file()
        report(f"10 maps, {localisation}", seconds({"CaBRNet": peer_maps, "pcx": pcx_maps}))
        report("  with the figure", seconds({"CaBRNet": peer_file, "pcx": pcx_file}))


def head_costs():
    """All that a head adds to a step, timed apart: a difference of two steps would be noise."""
    x, labels = torch.randn(32, 3, 224, 224), torch.arange(32)
    for name in ("ProtoPNet", "ProtoPShare", "ProtoTree", "ProtoPool", "TesNet", "PIPNet"):
        model = getattr(casebased, name)(casebased.Backbone("resnet18", pretrained=False), 200)
        backbone = model.train().extractor.backbone.to(memory_format=torch.channels_last)
        values = backbone(x := x.to(memory_format=torch.channels_last)).detach().requires_grad_()
        rest = model.extractor.add_on, model.similarity, model.head
        head_weights = itertools.chain(*(part.parameters() for part in rest))
        optimisers = torch.optim.Adam(backbone.parameters()), torch.optim.Adam(head_weights)

        def backbone_step(x=x, backbone=backbone, optimiser=optimisers[0]):
            optimiser.zero_grad()
            backbone(x).mean().backward()
            optimiser.step()

        def head_step(model=model, values=values, optimiser=optimisers[1]):
            optimiser.zero_grad()
            epoch = Epoch("", {"head": 1}, {}, sharpness=100)
            outcome = model.assess(model.extractor.add_on(values), labels, epoch)
            sum(outcome.terms.values()).backward()
            optimiser.step()
            with torch.no_grad():
                return outcome.after_step and outcome.after_step(0, 1)

        head_step()
        times = seconds({"backbone": backbone_step, "head": head_step}, 5)
        print(f"{name}'s head adds {times['head'] / times['backbone']:.1%}", flush=True)


def report(what, times):
    ours = (f"{k} {1000 * t:.0f} ms ({times['CaBRNet'] / t:.1f}x)" for k, t in times.items())
    print(f"{what}: {', '.join(ours)}", flush=True)


if __name__ == "__main__":
    options = arguments(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        tree_inference(Path(folder))
        explanation(options, Path(folder))
    head_costs()
