"""Foreign groups, duplicates and the audit's time. See also shortcuts.py and labels.py."""

import io

import numpy as np
import torch
from common import arguments, forward_pass, seconds
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.preprocessing import normalize
from strategies import backbone
from suite import data, networks
from torch.utils.data import DataLoader

import pcx
from pcx import demo
from pcx.data.images import image_folder

FOREIGN = {  # the first two were used to choose the method
    "Imagenette, ResNet-18": ("imagenette/train", "resnet18.tv_in1k", 224),
    "Fashion-MNIST, ResNet-18": (None, "resnet18.tv_in1k", 64),
    "Birds, ResNet-50": ("cub20/images", "resnet50.a1_in1k", 160),
    "Birds, DINOv2": ("cub20/images", "dinov2", 126),
}


def features_of(options, name):
    folder, network, side = FOREIGN[name]
    path = options.cache / f"foreign {name}.npz"
    if not path.exists():
        if folder is None:
            x, y = (part[:3000] for part in demo.load("train"))
            x = torch.nn.functional.interpolate(x, side).expand(-1, 3, -1, -1)
        else:
            x, y = data.photos(options.data / folder, side)
        np.savez(path, x=torch.cat(forward_pass(backbone(network), x)), y=y)
    return np.load(path).values()


def foreign(options):
    """Each class in turn is left out, and 2 to 5 % of the class most like it come from it."""
    for name in FOREIGN:
        (x, y), results = features_of(options, name), []
        means = normalize([x[y == label].mean(0) - x.mean(0) for label in range(y.max() + 1)])
        for turn, source in enumerate(range(0, len(means), len(means) // 10)):
            host = np.argsort(means @ means[source])[-2]
            count = max(3, round((y == host).sum() * (0.02, 0.035, 0.05)[turn % 3]))
            rows = np.r_[np.flatnonzero(y == source)[:count], np.flatnonzero(y != source)]
            labels = np.unique(np.where(y[rows] == source, host, y[rows]), return_inverse=True)[1]
            probe = LogisticRegression(C=0.1, max_iter=300).fit(x[rows], labels)
            head = torch.nn.Linear(*probe.coef_.shape[::-1])
            head.load_state_dict(
                {"weight": torch.tensor(probe.coef_), "bias": torch.tensor(probe.intercept_)}
            )
            model = torch.nn.Sequential(torch.nn.Identity(), head)
            run = pcx.PCX(model, "0", n_prototypes=1, progress=False).fit(x[rows], labels)
            found = run.audit().findings.query("kind in ('outliers', 'mislabelled')")
            f1 = [2 * (each < count).sum() / (len(each) + count) for each in found["samples"]]
            results.append((max(f1, default=0), len(found)))
        f1, listed = np.transpose(results)
        print(
            f"{name}: mean F1 {f1.mean():.2f}; 0.8 in {(f1 >= 0.8).sum()} of {len(f1)}; "
            f"{listed.mean():.1f} groups listed"
        )


def copied(x, rng):
    """An image of values from 0 to 1, shrunk to between 40 and 90 % and saved as a JPEG."""
    image, side = Image.fromarray((x * 255).byte().permute(1, 2, 0).squeeze(2).numpy()), x.shape[-1]
    small, file = max(24, int(side * rng.uniform(0.4, 0.9))), io.BytesIO()
    image.resize((small, small)).save(file, "jpeg", quality=int(rng.integers(40, 90)))
    pixels = np.atleast_3d(np.array(Image.open(file).resize((side, side))))
    return torch.tensor(pixels).permute(2, 0, 1) / 255


def duplicates(options):
    """A twentieth of the images get a copy, half of them with another label."""
    root, rng = options.data, np.random.default_rng(0)
    cifar = data.cifar(root, list(range(10)))
    sets = {
        "Imagenette": data.photos(root / "imagenette/train", 128),
        "Fashion-MNIST": demo.load("train"),
        "Birds": data.photos(root / "cub20/images", 128),
        "CIFAR-10": (cifar.x, cifar.y),
    }
    for name, (x, y) in sets.items():
        low, high = x.amin((0, 2, 3))[:, None, None], x.amax((0, 2, 3))[:, None, None]
        x, chosen = (x - low) / (high - low), rng.permutation(len(x))[: len(x) // 20]
        copies = torch.stack([copied(one, rng) for one in x[chosen]])
        labels = torch.cat([y, (y[chosen] + torch.arange(len(chosen)) % 2) % (y.max() + 1)])
        model = networks.pooled_cnn(x, int(y.max()) + 1).eval()
        run = pcx.PCX(model, n_prototypes=1, unlabelled=True, progress=False)
        original = run.fit(torch.cat([x, copies]), labels).sample_table()["duplicate_of"]
        is_copy, is_listed = np.arange(len(labels)) >= len(x), original.notna()
        right = (original[is_copy] == chosen).sum()
        print(
            f"{name}: F1 {f1_score(is_copy, is_listed):.3f}; {right} of {len(chosen)} copies are "
            f"traced, and {is_listed[~is_copy].sum()} other images are listed"
        )


def speed(options):
    """The whole audit beside a plain forward pass, both from the files."""
    model = pcx.load_model("timm/resnet18.tv_in1k")
    folder = options.data / "imagenette/train"
    run = pcx.PCX(model, store=options.cache / "audit.h5", progress=False).fit(folder)
    loader = DataLoader(image_folder(folder, pcx.Preprocessing()), 16)

    def audit():
        run.fit_.search = None
        return run.audit()

    time = seconds({"audit": audit, "pass": lambda: [forward_pass(model, x) for x, _ in loader]}, 1)
    print(f"{run.audit()}\n{time['audit']:.1f} s, or {time['audit'] / time['pass']:.2f} passes")


def growth(options):
    """At ten times the data."""
    x, y = demo.load("train")
    model, times = demo.train(x, y, progress=False), []
    x, y = torch.cat([x, x.flip(3), x.roll(2, 3)]), y.repeat(3)
    for count in (1_500, 15_000):
        run = pcx.PCX(model, n_prototypes=1, progress=False).fit(x[:count], y[:count])
        times.append(seconds({"audit": run.audit}, 1)["audit"])
    print(f"1,500 images: {times[0]:.1f} s; 15,000: {times[1]:.1f} s")


if __name__ == "__main__":
    options = arguments(__doc__, parts=["foreign", "duplicates", "speed", "growth"])
    options.cache.mkdir(exist_ok=True)
    for part in options.parts:
        globals()[part](options)
