import numpy as np
import pytest
import torch
from scipy.ndimage import convolve
from sklearn.linear_model import lars_path

from pcx import PCXError, demo
from pcx.casebased import ProtoPNet
from pcx.evaluation import explanation_benchmark, ood_benchmark
from pcx.interpretation import CODE, VEBI, Concepts, Particul, Patches, Topics
from pcx.interpretation.particul import detector_loss


@pytest.fixture(scope="module")
def few(train):
    return train[0][:500], train[1][:500]


def test_concepts_are_those_of_pcx(model, run, test):
    explained = Concepts(model).explain(test[0][:6], top=3)
    expected = torch.from_numpy(run.transform(test[0][:6])).topk(3)
    assert torch.equal(explained.units, expected.indices)
    torch.testing.assert_close(explained.weights, expected.values)
    assert explained.maps.shape == (6, 3, 28, 28)


def test_vebi_is_a_positive_lasso_on_channel_energies(model, few):
    x, energies = few[0], []
    with pytest.raises(PCXError, match="not fitted"):
        VEBI(model).explain(x[:1])
    vebi = VEBI(model, filters=5).fit(few)
    with torch.no_grad():
        for block in model.features:
            x = block(x)
            if isinstance(block, torch.nn.Sequential):
                energies.append(x.square().sum((2, 3)) / x.square().sum((1, 2, 3))[:, None])
        is_bag = (model(few[0]).argmax(1) == 8).double().numpy()
    values = torch.cat(energies, 1).double().numpy()
    expected = lars_path(values, is_bag, max_iter=5, method="lasso", positive=True)[2][:, -1]
    np.testing.assert_allclose(vebi.weights_[8], expected, atol=0.01)


def test_many_topics_are_complete_and_one_is_not(model, few, test):
    many, one = (Topics(model, n_topics=n, steps=250).fit(few) for n in (20, 1))
    assert many.completeness(test) > 0.8 > 0.3 > one.completeness(test)


def test_detector_loss_equals_its_formula():
    responses = 4 * torch.randn(3, 2, 5, 6)
    shares = responses.flatten(2).softmax(2).view_as(responses).numpy()
    locality = convolve(shares, np.ones((1, 1, 3, 3)), mode="constant").max((2, 3)).mean()
    overlap = (shares.sum(1).max((1, 2)) - 1).clip(0).mean()
    assert detector_loss(responses).item() == pytest.approx(overlap - locality, abs=1e-6)


def test_code_is_a_detector_of_the_ood_benchmark(model, few, test):
    ood = {"dim": 0.2 * demo.foreign_images(60)}
    table = ood_benchmark(model, few, test[0][:100], ood, detectors=["CODE"], resamples=10).table
    assert table["auroc"].min() > 70
    code = CODE(model, steps=20).fit(few)
    response = code.respond(test[0][:5])
    expected = (code.confidences(response).view(5, 10, 4).mean(2) * response.logits.softmax(1)).sum(
        1
    )
    np.testing.assert_allclose(code.outlier_scores(test[0][:5]), -expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:All prototypes")
def test_all_kinds_of_method_in_one_table(model, few, test):
    recipe = {"warm_up_epochs": 1, "joint_epochs": 0, "head_epochs": 0}
    patches = ProtoPNet(model, 10, prototypes_per_class=3).fit(few, **recipe)
    methods = {
        "pcx": Concepts(model),
        "vebi": VEBI(model),
        "topics": Topics(model, steps=50),
        "particul": Particul(model, steps=20),
        **{name: Patches(patches, name) for name in ("upsampling", "prp", "smoothgrad", "random")},
    }
    weights = [p.clone() for p in (*model.parameters(), *patches.parameters())]
    data = test[0][:4], test[1][:4]
    results = explanation_benchmark(methods, data, data[0][:, 0] > 0, train=few, top=3)
    assert "n/a" not in results.to_markdown() and len(results.samples) == 32
    assert results.table.loc["prp", "deletion"] < results.table.loc["random", "deletion"]
    assert all(map(torch.equal, weights, (*model.parameters(), *patches.parameters()), strict=True))
