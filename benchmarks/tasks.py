"""False alarms and p_error for each task, on real data. Nothing is calibrated on held-out data."""

import numpy as np
import torch
from common import arguments, cached, forward_pass
from sklearn.datasets import load_diabetes, load_digits, load_wine
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional

import pcx
from pcx import demo
from pcx.data.annotated import with_annotations
from pcx.data.opening import open_source
from pcx.model.stored import held_out_rows
from pcx.run.held_out import errors_of

SQUASHED = pcx.Preprocessing(160, resize=(160, 160))
COMMON_OBJECTS = 10


class Headed(nn.Module):
    """ResNet-18, frozen, under a head that labels the image or each of its pixels."""

    def __init__(self, classes, by_pixel):
        super().__init__()
        resnet = pcx.load_model("timm/resnet18.tv_in1k")
        self.body = nn.Sequential(*list(resnet.children())[: 7 if by_pixel else 8])
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))
        if by_pixel:
            hidden = nn.Conv2d(256, 64, 3, padding=1), nn.ReLU()
            self.head = nn.Sequential(
                *hidden, nn.Conv2d(64, classes, 1), nn.Upsample(scale_factor=4)
            )

    def forward(self, x):
        return self.head(self.body(x))


def trained(module, x, y, loss, steps, rate):
    optimiser = torch.optim.AdamW(module.parameters(), rate)
    for rows in torch.randint(len(x), (steps, 32)):
        optimiser.zero_grad()
        loss(module(x[rows]), y[rows]).backward()
        optimiser.step()
    return module.eval()


def annotated(folders, kind, annotations=None):
    sources = (open_source(folder, transform=SQUASHED) for folder in folders)
    sources = [with_annotations(source, kind, annotations) for source in sources]
    batches = [source.load([index]) for source in sources for index in source.indices]
    return torch.cat([x.inputs for x in batches]), [x.labels[0] for x in batches]


def halves(count, seed):
    return np.array_split(np.random.default_rng(seed).permutation(count), 2)


def with_heads(x, y, classes, loss, steps, seeds):
    """For each seed, a head that is trained on one half of the images."""
    by_pixel = y.ndim == 3
    features = torch.cat(forward_pass(Headed(classes, by_pixel).body.eval(), x)).clone()
    for seed in range(seeds):
        torch.manual_seed(seed)
        (train, test), model = halves(len(x), seed), Headed(classes, by_pixel).eval()
        trained(model.head, features[train], y[train], loss, steps, 3e-3)
        task = "segmentation" if by_pixel else "auto"
        yield pcx.PCX(model, task=task, progress=False).fit(x[train], y[train]), x[test], y[test]


def pixel_loss(logits, masks):
    return functional.cross_entropy(logits, masks[:, 2::4, 2::4], ignore_index=-1)


def pets(options):
    folder = options.data / "pets"
    x, masks = annotated([folder / "train", folder / "test"], "masks", folder / "trimaps")
    return with_heads(x, torch.stack(masks), 3, pixel_loss, 150, options.seeds)


def coco_masks(options):
    """The eleven classes with the most pixels, and one for all others."""
    x, masks = annotated(sorted((options.data / "coco/images").iterdir()), "masks")
    masks = torch.stack(masks)
    has_mask = (masks >= 0).flatten(1).any(1)
    x, masks = x[has_mask], masks[has_mask].clamp_min(0)
    numbers = torch.zeros(256, dtype=torch.long)
    numbers[masks.flatten().bincount()[1:].topk(11).indices + 1] = torch.arange(1, 12)
    return with_heads(x, numbers[masks], 12, pixel_loss, 300, options.seeds)


def coco_labels(options):
    x, boxes = annotated(sorted((options.data / "coco/images").iterdir()), "boxes")
    present = torch.stack([torch.isin(torch.arange(80), each[:, 4].long()) for each in boxes])
    y = present[:, present.sum(0).topk(COMMON_OBJECTS).indices].float()
    loss = functional.binary_cross_entropy_with_logits
    return with_heads(x, y, COMMON_OBJECTS, loss, 300, options.seeds)


def scenes(count, steps):
    """A small detector that is trained from scratch, on so few scenes that it memorises them."""

    def cases(options):
        known, new = demo.scenes("train", count * options.seeds), demo.scenes("test", 300)
        for start in range(0, count * options.seeds, count):
            some = demo.Scenes(*(part[start : start + count] for part in known))
            run = pcx.PCX(demo.train_on_scenes("detection", some, steps), progress=False)
            yield run.fit(some.images, some.boxes), new.images, new.boxes

    return cases


def table(load, steps):
    """An MLP on a table. Its target is the set's own number, or else the first column."""

    def cases(options):
        x, y = load(return_X_y=True)
        if load is load_wine:
            x, y = x[:, 1:], x[:, 0]
        x, y = (torch.tensor((v - v.mean(0)) / v.std(0).clip(1)).float() for v in (x * 100, y))
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            layers = nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
            model, (train, test) = nn.Sequential(*layers, nn.Linear(64, 1)), halves(len(x), seed)
            trained(model, x[train], y[train, None], functional.mse_loss, steps, 3e-3)
            yield pcx.PCX(model, progress=False).fit(x[train], y[train]), x[test], y[test]

    return cases


def embedding(name, **settings):
    def cases(options):
        train, test = (options.data / "imagenette" / split for split in ("train", "test"))
        path = cached(options, name, f"imagenette {settings}")
        yield pcx.PCX(name, store=path, progress=False, **settings).fit(train), test, None

    return cases


def detr(options):
    """It has been trained on the first split, and has not seen the second."""
    name = "facebook/detr-resnet-50"
    model = pcx.ConceptModel(name, progress=False)
    train, test = (
        pcx.extract(
            model, options.data / "coco/images" / x, path=cached(options, name, f"coco {x}")
        )
        for x in ("train", "val")
    )
    yield pcx.PCX(model).fit(train), test, None


CASES = {
    "DETR": detr,
    "scenes-memorised": scenes(100, 1000),
    "pets": pets,
    "coco-masks": coco_masks,
    "coco-labels": coco_labels,
    "diabetes": table(load_diabetes, 100),
    "diabetes-memorised": table(load_diabetes, 3000),
    "wine": table(load_wine, 1000),
    "digits": table(load_digits, 2000),
    "DINOv2": embedding("facebook/dinov2-small"),
    "DINOv2-clusters": embedding("facebook/dinov2-small", unlabelled=True),
    "CLIP": embedding("timm/vit_base_patch32_clip_224.openai", task="zero-shot"),
}


def measure(run, data, labels):
    rows, problems = held_out_rows(run.concept_model_, data, False, labels)
    scores = run.fit_.assess(rows).scores
    found = {"flagged": (run.fit_.calibration.p_values(scores) <= 0.05).mean()}
    is_wrong = errors_of(rows)
    known = ~np.isnan(is_wrong)
    if not (problems or run.unlabelled) and len(np.unique(is_wrong[known])) == 2:
        p_error, log_odds = run.fit_.error_model(rows, scores), rows.column("log_odds")
        found["wrong"], found["mean p_error"] = is_wrong[known].mean(), p_error[known].mean()
        found["AUROC p_error"] = roc_auc_score(is_wrong[known], p_error[known])
        found["AUROC confidence"] = roc_auc_score(is_wrong[known], -log_odds[known])
    return found, len(rows)


if __name__ == "__main__":
    options = arguments(__doc__, cases=list(CASES), seeds=5)
    options.cache.mkdir(exist_ok=True)
    for name in options.cases:
        results, counts = zip(*(measure(*case) for case in CASES[name](options)), strict=True)
        flagged = [100 * each["flagged"] for each in results]
        means = {key: np.mean([x[key] for x in results if key in x]) for key in results[0]}
        print(
            f"{name}: {np.mean(counts):.0f} rows, {np.mean(flagged):.1f} % flagged "
            f"({min(flagged):.1f} to {max(flagged):.1f});",
            ", ".join(f"{key} {value:.3f}" for key, value in means.items() if key != "flagged"),
            flush=True,
        )
