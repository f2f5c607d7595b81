"""False alarms of a ResNet-18 that was fine-tuned until it knows 20 bird classes by heart."""

import timm
import torch
from common import arguments
from torchvision.transforms import v2
from validation import flagged

import pcx
from pcx.data.images import read_image

AUGMENTATIONS = {
    "none": (6, lambda x: x),
    "crop and mirror": (
        12,
        v2.Compose([v2.RandomResizedCrop(224, (0.5, 1)), v2.RandomHorizontalFlip()]),
    ),
}


def cub(root, train):
    def column(name):
        return [line.split()[1] for line in (root / name).read_text().splitlines()]

    rows = zip(
        *map(column, ("images.txt", "image_class_labels.txt", "train_test_split.txt")), strict=True
    )
    chosen = [(file, int(label) - 1) for file, label, split in rows if int(split) == train]
    images = [pcx.Preprocessing()(read_image(root / "images" / file)) for file, _ in chosen]
    return torch.stack(images), torch.tensor([label for _, label in chosen])


def fine_tune(x, y, epochs, augment, seed):
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=int(y.max()) + 1)
    model.to(memory_format=torch.channels_last)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(30)]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-4, total_steps=len(batches))
    for rows in batches:
        images = torch.stack([augment(image) for image in x[rows]])
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        torch.nn.functional.cross_entropy(logits.float(), y[rows]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


if __name__ == "__main__":
    options = arguments(__doc__, seed=1)
    train, test = cub(options.data / "cub20", True), cub(options.data / "cub20", False)
    for name, (epochs, augment) in AUGMENTATIONS.items():
        model = fine_tune(*train, epochs, augment, options.seed)
        run = pcx.PCX(model, progress=False).fit(train)
        new = pcx.extract(model, test, progress=False)
        accuracy = [f"{(s.labels == s.predictions).mean():.1%}" for s in (run.store_, new)]
        print(f"Augmentation: {name}; training and test accuracy {accuracy}")
        print(f"  default ({run.calibration_}): {flagged(run.predict(new))}")
        print(f"  cross-fitting alone: {flagged(pcx.PCX(model).fit(run.store_).predict(new))}")
        run.calibrate(test[0][::2])
        print(f"  calibrated on half of the test images: {flagged(run.predict(test[0][1::2]))}")
