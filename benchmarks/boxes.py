"""DETR's boxes: how faithful each layer's concepts are, where heatmaps peak, and what they cost."""

import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from common import arguments
from transformers.modeling_outputs import BaseModelOutput

import pcx
from pcx.data.images import image_folder
from pcx.model.focus import Focus

LAYERS = {
    "backbone": "model.backbone.model.layer4",
    "encoder": "model.encoder",
    "decoder": "model.decoder",
}
DELETED = (0.01, 0.02, 0.05, 0.1, 0.2)  # shares of a layer's channels
BOXES_OF_AN_IMAGE = 2


class Deletion:
    """One image in the plain model, with a factor on each channel of one layer."""

    def __init__(self, model, x):
        self.model, self.x = model.model, x
        self.head = model.class_labels_classifier
        self.features = self.model.backbone(x, torch.ones_like(x[:, 0], dtype=torch.long))
        output = self.model(x)
        self.values = {
            "backbone": self.features[-1][0],
            "encoder": output.encoder_last_hidden_state,
            "decoder": output.last_hidden_state,
        }

    def activations(self, layer, query):
        values = self.values[layer][0]
        return {"backbone": values.flatten(1).mean(1), "encoder": values.mean(0)}.get(
            layer, values[query % len(values)]
        )

    def score(self, layer, factors, query, label):
        """The box's logit less that of "no object". The query stays the same."""
        hidden, (maps, mask) = self.values["decoder"], self.features[-1]
        if layer == "decoder":
            hidden = hidden * factors
        else:
            maps = maps * factors[:, None, None] if layer == "backbone" else maps
            encoded = (
                None if layer == "backbone" else BaseModelOutput(self.values["encoder"] * factors)
            )
            self.model.backbone.forward = lambda *_: [(maps, mask)]
            hidden = self.model(self.x, encoder_outputs=encoded).last_hidden_state
            del self.model.backbone.forward
        logits = self.head(hidden)[0, query]
        return logits[label] - logits[-1]

    def lost(self, layer, importance, query, label):
        """The mean fall of the score, as more and more channels are set to zero."""
        whole, left = self.score("decoder", 1, query, label), []
        for share in DELETED:
            factors = torch.ones(len(importance))
            factors[importance.topk(round(share * len(importance))).indices] = 0
            left.append(self.score(layer, factors, query, label))
        return float(whole - torch.stack(left).mean())

    def gradient(self, layer, query, label):
        """The true gradient, summed over positions: that of a constant added to each channel."""
        values = self.values[layer]
        self.values[layer] = tracked = values.clone().requires_grad_()
        features, self.features = self.features, [(tracked, self.features[-1][1])]
        if layer != "backbone":
            self.features = features
        with torch.enable_grad():
            ones = torch.ones(values.shape[1 if layer == "backbone" else 2])
            (gradient,) = torch.autograd.grad(self.score(layer, ones, query, label), tracked)
        self.values[layer], self.features = values, features
        return gradient[0].flatten(1).sum(1) if layer == "backbone" else gradient[0].sum(0)


def faithfulness(model, images):
    concept_model = pcx.ConceptModel(model, list(LAYERS.values()), progress=False)
    lost = defaultdict(list)
    for x in images:
        (rows,) = concept_model.rows(x)
        with torch.no_grad():
            deletion = Deletion(model, x)
            confidence = deletion.head(deletion.values["decoder"])[0].softmax(1)[:, :-1].amax(1)
            queries = confidence.argsort(descending=True)  # as the rows are ordered
            for row in np.random.default_rng(0).permutation(len(rows))[:BOXES_OF_AN_IMAGE]:
                box = int(queries[row]), int(rows.prediction[row])
                for layer, name in LAYERS.items():
                    orders = {
                        "pcx": torch.from_numpy(rows.at(name).relevance[row]),
                        "activation": deletion.activations(layer, box[0]),
                        "gradient": deletion.gradient(layer, *box),
                    }
                    for order, importance in orders.items():
                        lost[layer, order].append(deletion.lost(layer, importance, *box))
    for (layer, order), shares in lost.items():
        error = np.std(shares) / np.sqrt(len(shares))
        print(f"{layer}, by {order}: {np.mean(shares):.2f} +- {error:.2f} of {len(shares)} scores")


def peaks(model, images):
    """Of the whole heatmap of up to five boxes of each image."""
    concept_model, hits = pcx.ConceptModel(model, progress=False), defaultdict(list)
    for x in images:
        settled = concept_model.adapted(concept_model.open(x), labelled=False)
        (rows,), extractor = settled.rows(x), settled.extractor(x)
        boxes = rows.box * np.tile(x.shape[:1:-1], 2)
        with settled.propagation(x, []) as propagation:
            for row in np.random.default_rng(0).permutation(len(rows))[:5]:
                weights = extractor.output_weights(propagation.trace, Focus(number=int(row)))
                heatmap = propagation.heatmap(weights, {})[0].numpy()
                point = np.add(np.unravel_index(heatmap.argmax(), heatmap.shape)[::-1], 0.5)
                is_hit = (boxes[row, :2] <= point).all() and (point <= boxes[row, 2:]).all()
                hits["all boxes"].append(is_hit)
                if (rows.prediction == rows.prediction[row]).sum() > 1:
                    hits["boxes with others of their class"].append(is_hit)
    for kind, found in hits.items():
        print(f"The heatmap peaks inside for {np.mean(found):.0%} of {len(found)} {kind}")


def cost(model, images, layer=None):
    concept_model = pcx.ConceptModel(model, layer, progress=False)
    settled = concept_model.adapted(concept_model.open(images[0]), labelled=False)
    list(settled.rows(images[0]))
    ours, plain, counts = [], [], []
    for x in images:
        start = time.process_time()
        counts += map(len, settled.rows(x))
        ours.append(time.process_time() - start)
        with torch.inference_mode():
            model(x)
        plain.append(time.process_time() - start - ours[-1])
    ratios = np.divide(ours, plain)
    print(
        f"All boxes of an image: {sum(ours) / sum(plain):.2f} forward passes for "
        f"{np.mean(counts):.1f} boxes; at most {ratios.max():.2f}, for {counts[ratios.argmax()]}"
    )


if __name__ == "__main__":
    jobs = {"faithfulness": faithfulness, "peaks": peaks, "cost": cost}
    jobs["backbone-cost"] = partial(cost, layer=LAYERS["backbone"])
    options = arguments(__doc__, jobs=list(jobs), split="val", images=20, size=800)
    detr = pcx.load_model("facebook/detr-resnet-50").requires_grad_(False)
    preprocessing = replace(detr.preprocessing, size=(options.size, 1333))
    photos = image_folder(options.data / "coco/images" / options.split, preprocessing)
    chosen = np.linspace(0, len(photos) - 1, options.images).astype(int)
    for job in options.jobs:
        jobs[job](detr, [photos[index][0][None] for index in chosen])
