"""Names: their time beside semanticlens, the context share against masks, and a known watermark.

`--sheet` draws factors with their names and crops, for judging the names by eye.
"""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import arguments, cached, network, seconds
from PIL import Image, ImageDraw
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import normalize

import pcx
from pcx.concepts.names.encoders import DEFAULT_ENCODER
from pcx.data.images import image_folder
from pcx.data.layouts import open_split
from pcx.data.preprocessing import preprocessing_of

RESNET = "timm/resnet18.tv_in1k"
DINOV2 = "facebook/dinov2-small"
IMAGENETTE = [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]


def pet_mask(root, file):
    return np.asarray(Image.open(root / "pets/trimaps" / f"{file.stem}.png")) != 2


def bird_mask(root, file):
    names = pd.read_csv(root / "cub20/images.txt", sep=" ", names=["id", "file"], index_col="file")
    boxes = pd.read_csv(root / "cub20/bounding_boxes.txt", sep=" ", header=None, index_col=0)
    x, y, width, height = boxes.loc[names.loc[f"{file.parent.name}/{file.name}", "id"]].round()
    mask = np.zeros(Image.open(file).size[::-1], bool)
    mask[int(y) : int(y + height), int(x) : int(x + width)] = True
    return mask


def described(name, data, options):
    model = network(name, options, {"pets": "pets/train", "cub20": "cub20/images"}[data])
    transform, root = preprocessing_of(model), options.data / data
    train, test = (
        open_split(root, part, transform) or image_folder(root / part, transform)
        for part in ("train", "test")
    )
    run = pcx.PCX(model, store=cached(options, name, data), progress=False).fit(train)
    return run.describe(), test, transform


def context(name, data, mask_of, options):
    """Set `context_share` beside the share of relevance off the true object, on held-out photos."""
    (run, test, transform), rows = described(name, data, options), []
    for index in range(0, len(test), max(1, len(test) // 160)):
        (x, label), file = test[index], Path(test.samples[index][0])
        mask = transform(Image.fromarray(mask_of(options.data, file)).convert("RGB"))[0]
        support = run.factor_maps(x, label).clip(0)
        support /= support.sum()
        table = run.factors(label).assign(label=label, photo=index, all=support.sum((1, 2)))
        off_object = support[:, (mask < mask.mean() - 1e-4).numpy()].sum(1)
        table.attrs = {}
        rows.append(table.assign(true=off_object, stated=table["all"] * table["context_share"]))
    table, said = pd.concat(rows), []
    for unit, keys in {
        "factors": ["label", "factor"],
        "classes": "label",
        "photos": "photo",
    }.items():
        sums = table.groupby(keys)[["all", "stated", "true"]].sum().query("all > 0")
        stated, true = sums["stated"] / sums["all"], sums["true"] / sums["all"]
        said.append(f"{stated.corr(true):.2f} over {len(sums)} {unit}")
    means = f"stated {stated.mean():.0%}, true {true.mean():.0%}"
    print(f"{data}, {name}: correlation {', '.join(said)}; {means}", flush=True)


def on_cifar(options):
    folder = (options.cache / "cifar").absolute()
    with zipfile.ZipFile(options.data / "cifar10n.zip") as archive:
        labels = pd.read_csv(archive.open("cifar10n/labels.csv"))["reference"][:400]
        for row, label in labels.items():
            (folder / label).mkdir(parents=True, exist_ok=True)
            (folder / label / f"{row}.jpg").write_bytes(
                archive.read(f"cifar10n/images/{row:05d}.jpg")
            )
    return pcx.PCX(network(RESNET, options, str(folder)), progress=False).fit(folder).describe()


def on_imagenette(options):
    model = network(DINOV2, options, "imagenette/train")
    photos = image_folder(options.data / "imagenette/train", model.preprocessing)
    names = pd.read_csv(options.data / "imagenette/classes.csv")["name"].str.split(",").str[0]
    run = pcx.PCX(model, class_names=names.tolist(), progress=False)
    return run.fit(torch.utils.data.Subset(photos, range(0, len(photos), 5))).describe()


def draw_sheet(runs, path, count=80):
    """Draw factors at random, each with its name and four crops."""
    every = [(r, c, k) for r in runs for c in range(len(r.classes_)) for k in r.factors(c).factor]
    sheet = Image.new("RGB", (5 * 345, count // 5 * 98), "white")
    for place, drawn in enumerate(
        np.sort(np.random.default_rng(0).permutation(len(every))[:count])
    ):
        (run, label, k), x, y = every[drawn], place % 5 * 345, place // 5 * 98
        name = run.concepts.factors.names(label)[k]
        text = f"{place} {name.name or '-'}{' (context)' * name.is_context}"
        ImageDraw.Draw(sheet).text((x, y), f"{text} [{run.class_names_[label]}]", "black")
        for i, crop in enumerate(run.concepts.factors.examples(label, [k], 4)[k]):
            tile = Image.fromarray((255 * crop).astype(np.uint8)).resize((83, 83))
            sheet.paste(tile, (x + 84 * i, y + 13))
    sheet.save(path)


def watermark(options, share, labels):
    """Overlay a share of some classes' photos, and search for it."""
    from imagenet_w import AddWatermark

    model = pcx.load_model(RESNET)
    plain = replace(preprocessing_of(model), mean=(0, 0, 0), std=(1, 1, 1))
    dataset = image_folder(options.data / "imagenette/train", plain)
    x, y = torch.utils.data.default_collate([dataset[i] for i in range(0, len(dataset), 3)])
    draws = torch.rand(len(x), generator=torch.Generator().manual_seed(0))
    is_marked = (draws < share) & torch.isin(y, torch.tensor(labels))
    x[is_marked] = torch.stack(list(map(AddWatermark(224), x[is_marked])))
    x = normalize(x, preprocessing_of(model).mean, preprocessing_of(model).std)
    run = pcx.PCX(model, classes=IMAGENETTE, progress=False).fit(x, y)
    found = run.search("Chinese watermark").head(3)
    marked = []
    for row in found.itertuples():
        best = np.argsort(-run.concepts.factors.of(row.label).strengths()[:, row.factor])[:5]
        rows = run.concepts.factors.rows(row.label)[best]
        marked.append(int(is_marked[run.store_.indices[rows]].sum()))
    print(f"Watermark on {share:.0%} of {labels}:\n{found.assign(marked_of_5=marked).round(2)}")


def speed(options):
    """semanticlens in its fastest form: whole photos by activation, each embedded once."""
    import semanticlens

    folder, model = options.data / "imagenette/train", pcx.load_model(RESNET)
    run = pcx.PCX(model, store=cached(options, RESNET, "train"), progress=False).fit(folder)

    def peer():
        clip = semanticlens.foundation_models.OpenClip(f"hf-hub:{DEFAULT_ENCODER}")
        photos = ImageFolder(folder, preprocessing_of(model)), ImageFolder(folder)
        photos[0].name = photos[1].name = "imagenette"
        visualiser = semanticlens.component_visualization.ActivationComponentVisualizer(
            model, *photos, ["layer4"], num_samples=20
        )
        concepts = semanticlens.Lens(clip).compute_concept_db(visualiser, batch_size=16)
        return concepts["layer4"].mean(1)

    jobs = {"factors": run.concepts.factors.fit_all, "names": run.describe, "peer": peer}
    time = seconds(jobs, 1)
    print(
        f"Factors {time['factors']:.1f} s; names {time['names']:.1f} s more, "
        f"{time['peer'] / time['names']:.1f}x semanticlens"
    )


if __name__ == "__main__":
    options = arguments(__doc__, parts=["speed", "context", "watermark"], sheet="")
    if "speed" in options.parts:
        speed(options)
    if "context" in options.parts:
        context(RESNET, "pets", pet_mask, options)  # the development case
        context(RESNET, "cub20", bird_mask, options)
        context(DINOV2, "pets", pet_mask, options)
    if options.sheet:
        draw_sheet([on_cifar(options), on_imagenette(options)], options.sheet)
    if "watermark" in options.parts:
        watermark(options, 0.3, [3])
        watermark(options, 0.1, list(range(10)))
