"""The PCX paper's OOD protocol: a model's own test set against far-OOD sets.

    python ood_protocol.py cifar10 --model timm/resnet18 --weights cifar10.pt
    python ood_protocol.py CUB --model timm/resnet18 --weights cub.pt --ood LSUN iSUN

The first argument is `cifar10`, or a folder with `train/` and `test/`. torchvision downloads
CIFAR-10, SVHN and Textures; it has neither LSUN (crop) nor iSUN, so give those as folders.
"""

import argparse
from pathlib import Path

from torchvision import datasets

import pcx
from pcx.data.preprocessing import preprocessing_of

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data")
parser.add_argument("--model", required=True)
parser.add_argument("--weights")
parser.add_argument("--ood", nargs="*", type=Path, default=[], help="folders of OOD images")
parser.add_argument("--no-download", action="store_true", help="leave out SVHN and Textures")
parser.add_argument("--device")
options = parser.parse_args()

model = pcx.load_model(options.model, options.weights)
download = {"root": "data", "transform": preprocessing_of(model), "download": True}
if options.data == "cifar10":
    train, test = (datasets.CIFAR10(train=part, **download) for part in (True, False))
else:
    train, test = Path(options.data, "train"), Path(options.data, "test")
ood = {folder.name: folder for folder in options.ood}
if not options.no_download:
    ood |= {
        "SVHN": datasets.SVHN(split="test", **download),
        "Textures": datasets.DTD(split="test", **download),
    }

results = pcx.evaluation.ood_benchmark(
    model, train, test, ood, cache="passes", device=options.device
)
print(results.to_markdown())
results.to_csv("ood.csv")
