"""Independent references, and small models to compare on."""

import copy

import h5py
import numpy as np
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from zennit import composites, rules, types
from zennit.layer import Sum
from zennit.torchvision import ResNetBasicBlockCanonizer

import pcx

BASE = [(types.Activation, rules.Pass()), (Sum, rules.Norm()), (types.AvgPool, rules.Norm())]


def vectors(model, x, layer=None, **options):
    return extract(model, x, layer, **options).vectors()


def extract(model, x, layers=None, **options):
    return pcx.extract(model, x, layers, target="prediction", progress=False, **options)


def l1(first, second):
    return np.abs(np.asarray(first) - np.asarray(second)).sum(1).max()


def shares(relevance):
    sums = relevance.detach().reshape(*relevance.shape[:2], -1).sum(2)
    return (sums / sums.abs().sum(1, keepdim=True)).numpy()


def with_statistics(model):
    """BatchNorm layers that do something."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
            module.weight.data.uniform_(0.5, 1.5)
            module.bias.data.normal_(0, 0.2)
    return model.eval()


def without_constants(model):
    """No bias, mean or embedding is added anywhere, so relevance is conserved."""
    added = ("bias", "running_mean", "pos_emb", "position_emb", "token_type", "_token")
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if any(word in name for word in added) and tensor.is_floating_point():
            tensor.data.zero_()
        elif tensor.is_floating_point() and tensor.abs().max() < 1e-4:
            tensor.data.normal_(0, 0.2)  # branches that start switched off
    return model.eval()


def folded(model):
    """A copy with BatchNorm folded exactly by torch, and its modules kept."""
    plain, fused = copy.deepcopy(model), dict(fuse(model).named_modules())
    for name, module in list(plain.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            plain.set_submodule(name, nn.Identity())
        elif isinstance(module, nn.Conv2d):
            plain.set_submodule(name, fused[name])
        elif isinstance(module, nn.ReLU):
            module.inplace = False
    return plain


def zennit_composite(name):
    canonizers = [ResNetBasicBlockCanonizer()]
    if name == "epsilon":
        linear = (types.Linear, Sum, types.AvgPool)  # pcx's epsilon is the limit of a small one
        layer_map = [(linear, rules.Epsilon(1e-12)), *BASE]
        return composites.LayerMapComposite(layer_map, canonizers=canonizers)
    return composites.COMPOSITES[name](canonizers=canonizers)


def zennit_relevance(model, composite, x, layers):
    """Relevance at `layers` for the predicted class, by zennit alone."""
    outputs = {}

    def keep(name):
        def hook(module, args, output):
            outputs[name] = output
            output.retain_grad()

        return model.get_submodule(name).register_forward_hook(hook)

    with composite.context(model):
        handles = [keep(name) for name in layers]
        logits = model(x.clone().requires_grad_())
        logits.backward(logits.detach() * (logits == logits.max(1, keepdim=True).values))
    for handle in handles:
        handle.remove()
    return [outputs[name].grad for name in layers]


def gradient_times_activation(model, x, layer):
    """The epsilon rule of a ReLU network, by plain autograd."""
    model, kept = copy.deepcopy(model).eval(), []

    def hook(module, args, output):
        kept.append(output)
        return output.clone()

    model.get_submodule(layer).register_forward_hook(hook)
    logits = model(x.clone().requires_grad_())
    return kept[0] * torch.autograd.grad(logits.max(1).values.sum(), kept[0])[0]


class Net(nn.Module):
    """A model from a forward function and named modules."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def conv(inputs=4, outputs=4, bias=False):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


def small(between=lambda net, x: x.relu(), end=lambda logits: logits, outputs=3, **modules):
    """`first`, then `between`, then `last` and a head; all without biases."""

    def forward(net, x):
        return end(net.head(net.last(between(net, net.first(x))).relu().mean((2, 3))))

    head = nn.Linear(5, outputs, bias=False)
    return Net(forward, first=conv(3), last=conv(4, 5), head=head, **modules)


def assert_conserved(store, layer=None):
    scale = np.abs(store.logits).max()
    assert scale > 0
    np.testing.assert_allclose(store.totals(layer), store.logits, atol=1e-3 * scale)


def contents(path):
    """Every array of an HDF5 file, and its attributes but for the random identifier."""
    with h5py.File(path) as file:
        found = {key: value for key, value in file.attrs.items() if key != "id"}
        file.visititems(
            lambda name, item: found.update(
                {name: item[()] if isinstance(item, h5py.Dataset) else dict(item.attrs)}
            )
        )
    return found
