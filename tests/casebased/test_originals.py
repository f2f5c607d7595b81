"""Files in the layouts of the original ProtoPNet and ProtoTree, written by stand-in classes."""

import os
import pickle
import random
import subprocess
import sys
import types
from collections import OrderedDict
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torchvision.models import resnet

from pcx import PCXError
from pcx.casebased import load_checkpoint


class BasicBlock(resnet.BasicBlock):
    pass


class Bottleneck(resnet.Bottleneck):
    pass


class ResNet_features(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
        self.layer1 = nn.Sequential(BasicBlock(8, 8))
        self.layer2 = nn.Sequential(Bottleneck(8, 4, 2, shortcut), Bottleneck(16, 4))
        self.block = BasicBlock  # the original keeps the class itself

    def forward(self, x):
        return self.layer2(self.layer1(self.maxpool(self.relu(self.bn1(self.conv1(x))))))


class VGG_features(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(8))

    def forward(self, x):
        return self.features(x)


class _DenseLayer(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


class _DenseBlock(nn.Sequential):
    pass


class DenseNet_features(VGG_features):
    def __init__(self):
        super().__init__()
        layer = _DenseLayer(OrderedDict(norm1=nn.BatchNorm2d(16), conv1=nn.Conv2d(16, 4, 1)))
        self.features.extend([_DenseBlock(layer), nn.Conv2d(20, 16, 1), nn.AvgPool2d(2)])


def squared_distances(z, prototypes):
    return (z[:, None] - prototypes).square().sum(2).flatten(2).amin(2)


class PPNet(nn.Module):
    def __init__(self, features, activation):
        super().__init__()
        self.features, self.img_size, self.epsilon = features, 64, 0.02
        self.prototype_activation_function = activation
        layers = nn.Conv2d(16, 6, 1), nn.ReLU(), nn.Conv2d(6, 6, 1), nn.Sigmoid()
        self.add_on_layers = nn.Sequential(*layers)
        self.prototype_class_identity = torch.eye(3)[[0, 0, 1, 2, 2, 2, 2]]  # pruned
        self.prototype_vectors = nn.Parameter(torch.rand(7, 6, 1, 1))
        self.ones = nn.Parameter(torch.ones(7, 6, 1, 1), requires_grad=False)
        self.last_layer = nn.Linear(7, 3, bias=False)

    def forward(self, x):
        d = squared_distances(self.add_on_layers(self.features(x)), self.prototype_vectors)
        linear = self.prototype_activation_function == "linear"
        return self.last_layer(-d if linear else torch.log((d + 1) / (d + self.epsilon)))


class Leaf(nn.Module):
    def __init__(self, by_sum):
        super().__init__()
        self._kontschieder_normalization = by_sum
        self._dist_params = nn.Parameter(3 * torch.rand(3), requires_grad=False)

    def forward(self, present):
        t = self._dist_params
        return t / t.sum() if self._kontschieder_normalization else t.softmax(0)


class Branch(nn.Module):
    def __init__(self, depth, by_sum):
        super().__init__()
        self.l, self.r = (Branch(depth - 1, by_sum) if depth > 1 else Leaf(by_sum) for _ in "lr")

    def forward(self, present):
        return (1 - present[self]) * self.l(present) + present[self] * self.r(present)


class L2Conv2D(nn.Module):
    def __init__(self):
        super().__init__()
        self.prototype_vectors = nn.Parameter(torch.rand(15, 6, 1, 1))


class ProtoTree(nn.Module):
    def __init__(self, net, logs, by_sum):
        super().__init__()
        self._root, self._net, self._log_probabilities = Branch(4, by_sum), net, logs
        self._add_on = nn.Sequential(nn.Conv2d(16, 6, 1, bias=False), nn.Sigmoid())
        self.prototype_layer = L2Conv2D()
        branches = [m for m in self._root.modules() if isinstance(m, Branch)]
        self._out_map = dict(zip(branches, random.Random(0).sample(range(15), 15), strict=True))
        self._parents = {child: b for b in branches for child in b.children()}
        self._root.r.l, self._root.l = self._root.r.l.r.r, self._root.l.r  # pruned

    def forward(self, x):
        d = squared_distances(self._add_on(self._net(x)), self.prototype_layer.prototype_vectors)
        output = self._root({b: (-d[:, [j]].sqrt()).exp() for b, j in self._out_map.items()})
        return output.log() if self._log_probabilities else output


@contextmanager
def original_modules(prefix):
    homes = {
        f"{prefix}resnet_features": [ResNet_features, BasicBlock, Bottleneck],
        f"{prefix}vgg_features": [VGG_features],
        f"{prefix}densenet_features": [DenseNet_features, _DenseBlock, _DenseLayer],
        "model": [PPNet],
        "prototree.prototree": [ProtoTree],
        "prototree.branch": [Branch],
        "prototree.leaf": [Leaf],
        "util.l2conv": [L2Conv2D],
        "features": [],
        "prototree": [],
        "util": [],
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, classes in homes.items():
            patch.setitem(sys.modules, name, module := types.ModuleType(name))
            module.__file__ = __file__  # the old format stores each class's source
            for kind in classes:
                patch.setattr(kind, "__module__", name)
                setattr(module, kind.__name__, kind)
        yield


def test_files_give_the_right_outputs_in_a_process_without_their_modules(tmp_path):
    x, expected = torch.randn(3, 3, 64, 64), {}
    for i, backbone in enumerate([ResNet_features, VGG_features, DenseNet_features]):
        pair = (
            PPNet(backbone(), "linear" if i == 1 else "log"),
            ProtoTree(backbone(), i == 1, i == 2),
        )
        for model, prefix in zip(pair, ("", "features."), strict=True):
            model(x)  # moves the BatchNorm statistics
            model.eval()
            stem = tmp_path / f"{type(model).__name__}{i}"
            with original_modules(prefix):
                torch.save(model, f"{stem}.pth")
                torch.save(model, f"{stem}-old.pth", _use_new_zipfile_serialization=False)
                stem.with_suffix(".pkl").write_bytes(pickle.dumps(model))
            expected |= {f"{stem}{end}": model(x).detach() for end in (".pth", "-old.pth", ".pkl")}
    torch.save((x, expected), tmp_path / "expected.pt")
    script = """
import sys, torch, pcx.casebased
x, expected = torch.load("expected.pt")
for path, output in expected.items():
    model = pcx.casebased.load_checkpoint(path)
    model.save("again")
    for each in (model, pcx.casebased.load_checkpoint("again")):
        torch.testing.assert_close(each(x), output, atol=1e-4, rtol=0)
    assert "PPNet" not in path or model.members.sum(0).tolist() == [2, 1, 4]
assert not {"model", "prototree", "resnet_features"} & set(sys.modules)
print(len(expected))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "18", done.stderr


def test_a_tree_state_dict_is_refused_and_its_folder_opens(tmp_path):
    tree = ProtoTree(VGG_features(), False, False)
    torch.save(tree.state_dict(), tmp_path / "model_state.pth")
    for path in (tmp_path, tmp_path / "model_state.pth"):
        with pytest.raises(PCXError, match=r"map from nodes to prototypes.*model.pth or tree.pkl"):
            load_checkpoint(path)
    with original_modules("features."):
        torch.save(tree, tmp_path / "model.pth")
    assert len(load_checkpoint(tmp_path).prototype_table()) == 8


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("form", ["zip", "old", "plain", "nested"])
def test_a_pickle_that_names_anything_else_is_refused(form, tmp_path):
    payload, path = {"a": Call(os.mkdir, str(tmp_path / "ran"))}, tmp_path / "model.pth"
    if form in ("zip", "old"):
        torch.save(payload, path, _use_new_zipfile_serialization=form == "zip")
    else:
        nested = Call(torch.storage._load_from_bytes, pickle.dumps(payload))
        path.write_bytes(pickle.dumps(nested if form == "nested" else payload))
    with pytest.raises(PCXError, match=r"names \w+\.mkdir, which is not on the list"):
        load_checkpoint(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(PCXError, match="damaged"):
        load_checkpoint(tmp_path)
