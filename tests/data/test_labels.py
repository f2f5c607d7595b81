"""Labels and samples are never dropped or merged."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import accuracy_score
from torch import nn
from torch.utils import data

import pcx
from pcx import PCX, PCXError
from pcx.cli.classes import parse_classes
from pcx.data.classes import require_same_numbering
from pcx.data.images import image_folder
from pcx.data.lists import label_list, read_class_names
from pcx.data.opening import open_source

PLAIN = pcx.Preprocessing((6, 6), mean=(0, 0, 0), std=(1, 1, 1))
NAMES = np.array(["dog", "Ant", "ant"])


def brightest_channel(classes=3):
    model = nn.Sequential(
        nn.Conv2d(3, 3, 1, bias=False),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(3, classes, bias=False),
    )
    model[0].weight.data = torch.eye(3)[..., None, None]
    weights = torch.tensor([[-1.0, 1, 0]]) if classes == 1 else torch.eye(3)[:classes] + 0.1
    model[4].weight.data = weights
    return model.eval()


def samples(classes=3, count=30):
    y = torch.arange(count) * classes // count  # sorted, so that no first batch shows them all
    x = torch.rand(count, 3, 6, 6) / 2 + torch.eye(3)[y][..., None, None] / 2
    return (x * 255).round() / 255, y


def pictures(x):
    return [Image.fromarray(p) for p in (x * 255).round().byte().permute(0, 2, 3, 1).numpy()]


def fit(model, *arguments, **options):
    return PCX(model, n_prototypes=1, progress=False, **options).fit(*arguments)


def write_images(folder, x):
    for i, image in enumerate(pictures(x)):
        image.save(folder / f"{i:02}.png")


FORMS = {
    "X, y": lambda x, y: (x, y),
    "series": lambda x, y: (x, pd.Series(y, index=np.arange(len(y))[::-1]).astype("category")),
    "list of samples": lambda x, y: (list(zip(x, y.tolist(), strict=True)),),
    "loader": lambda x, y: (data.DataLoader(list(zip(x, y, strict=True)), 4, shuffle=True),),
    "list of batches": lambda x, y: (list(zip(x.split(10), np.split(y, 3), strict=True)),),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("outputs", "values", "classes"),
    [
        (1, [-1, 1], None),
        (2, [-1.0, 1.0], None),
        (2, [False, True], None),
        (3, ["A", "B", "b"], None),
        (3, NAMES, {"dog": 0, "Ant": 1, "ant": 2}),
    ],
)
def test_predictions_are_in_the_datas_labels(form, outputs, values, classes):
    x, numbers = samples(len(values))
    y = np.array(values)[numbers]
    run = fit(brightest_channel(outputs), *FORMS[form](x, y), classes=classes)
    np.testing.assert_array_equal(run.store_.labels, numbers)
    np.testing.assert_array_equal(run.classes_, values)
    assert accuracy_score(y, run.predict(x)) == 1


@pytest.mark.parametrize(("values", "classes"), [([1, -1], [1, 0]), (["z", "a"], [1, 0])])
def test_labels_outlast_saving_and_updating(values, classes, tmp_path):
    model, (x, numbers) = brightest_channel(), samples(2)
    y = np.array(values)[numbers]
    fit(model, x[:25], y[:25], classes=torch.tensor(classes)).save(tmp_path / "run.h5")
    run = PCX.load(tmp_path / "run.h5", model, (x[:25], y[:25]))
    np.testing.assert_array_equal(run.predict(x).label, y)
    for asked in (y[0], y[-1]):
        assert run.explain(x[0], asked).class_name == str(asked)
    np.testing.assert_array_equal(run.update((x, y)).predict(x).label, y)


def test_a_store_is_not_reused_when_names_swap_outputs(tmp_path):
    model, (x, y) = brightest_channel(), samples()
    fit(model, x, NAMES[y], classes={"dog": 0, "Ant": 1, "ant": 2}, store=tmp_path / "s.h5")
    with pytest.raises(PCXError, match="labels"):
        fit(model, x, NAMES[y], classes={"Ant": 0, "dog": 1, "ant": 2}, store=tmp_path / "s.h5")


def test_class_names_give_the_order_of_string_labels():
    x, y = samples()
    run = fit(brightest_channel(), x, NAMES[y], class_names=list(NAMES))
    np.testing.assert_array_equal(run.predict(x).class_name, NAMES[y])


def test_minus_one_beside_other_labels_is_no_label():
    x, y = samples(2)
    y[::3] = -1
    np.testing.assert_array_equal(fit(brightest_channel(2), x, y).store_.labels, y)


def test_a_sorted_stream_of_signs_asks_for_classes():
    model, (x, y) = brightest_channel(1), samples(2)
    batches = list(zip(x.split(10), (2 * y - 1).split(10), strict=True))
    with pytest.raises(PCXError, match=r"classes=\{-1: 0, 1: 1\}"):
        fit(model, iter(batches))
    np.testing.assert_array_equal(fit(model, iter(batches), classes={-1: 0, 1: 1}).store_.labels, y)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (torch.eye(3).repeat(10, 1) * 0.7 + 0.1, "one class number"),
        (["a", "b", None] * 10, "sample 2 has"),
        ([0, 1, np.nan] * 10, "sample 2 has"),
        (["a", "b"] * 15, "2 labels.*3 classes"),
    ],
)
def test_unusable_labels_name_the_cause(labels, cause):
    with pytest.raises(PCXError, match=cause):
        fit(brightest_channel(), samples()[0], labels)


def test_tensors_as_labels():
    x, y = samples()
    run = fit(brightest_channel(), x, list(y), classes=list(torch.arange(3)))
    assert run.explain(x[0], y[-1]).class_name == run.explain(x[0], y[-1:]).class_name == "2"


class Drawn(data.Sampler):
    def __init__(self, among, seed=None):
        self.among, self.seed = among, seed

    def __len__(self):
        return len(self.among)

    def __iter__(self):
        generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)
        return iter(self.among[torch.randint(len(self), (len(self),), generator=generator)])


@pytest.mark.parametrize("among", [torch.arange(300), torch.arange(0, 300, 2)])
def test_a_sampler_with_replacement_gives_all_that_it_can_draw(among):
    state = torch.get_rng_state()
    source = open_source(data.DataLoader(torch.zeros(300, 1), 8, sampler=Drawn(among)))
    np.testing.assert_array_equal(source.indices, among)
    assert torch.equal(state, torch.get_rng_state())


def test_a_sampler_that_always_repeats_its_draws_is_named():
    with pytest.warns(UserWarning, match="sampler"):
        open_source(data.DataLoader(torch.zeros(50, 1), 8, sampler=Drawn(torch.arange(50), 0)))


def test_data_frames(tmp_path):
    model, x = (
        nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)),
        torch.randn(40, 4).round(),
    )
    frame = pd.DataFrame(x.numpy(), columns=list("abcd"), index=range(40, 0, -1))
    frame = frame.astype({"a": int, "b": "Int64", "c": float})
    y = np.array(["no", "yes"])[model(x).argmax(1)]
    options = {"classes": {"no": 0, "yes": 1}}
    expected = fit(model, x, y, **options).store_.vectors()
    for arguments in ((frame, y), ((frame, pd.Series(y)),), (frame.assign(label=y),)):
        run = fit(model, *arguments, **options)
        np.testing.assert_allclose(run.store_.vectors(), expected, atol=1e-6)
    run.save(tmp_path / "run.h5")
    run = PCX.load(tmp_path / "run.h5", model)
    assert run.predict(frame.iloc[3]).label == y[3]
    with pytest.raises(PCXError, match="same order"):
        run.predict(frame[list("bacd")])
    with pytest.raises(PCXError, match="'note'"):
        run.predict(frame.assign(note="text"))


class HubRows:
    def __init__(self, x, y, key="label"):
        self.features = {"img": SimpleNamespace(), key: SimpleNamespace(names=list(NAMES))}
        self.rows = [
            {"id": "x", "img": p, key: int(k)} for p, k in zip(pictures(x), y, strict=True)
        ]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize(
    "form",
    [
        HubRows,
        lambda x, y: HubRows(x, y, "fine_label"),
        lambda x, y: data.DataLoader(data.Subset(HubRows(x, y), range(30)), 4, shuffle=True),
        lambda x, y: iter(HubRows(x, y).rows),
        lambda x, y: list(zip(pictures(x), y, strict=True)),
    ],
)
def test_rows_with_pil_images(form):
    model, (x, y) = brightest_channel(), samples()
    rows = form(x, y)
    run = fit(model, rows, preprocessing=PLAIN)
    np.testing.assert_array_equal(run.store_.labels, y)
    np.testing.assert_allclose(run.store_.vectors(), run.transform(x), atol=1e-5)
    if isinstance(rows, HubRows | data.DataLoader):
        assert run.class_names_ == list(NAMES)
        assert run.predict(HubRows(x, y)[29]).class_name == ["ant"]


@pytest.mark.parametrize("finish", [lambda a: a, lambda a: torch.tensor(a).permute(2, 0, 1)])
def test_transforms_in_the_style_of_albumentations(finish, tmp_path):
    def compose(*positional, **named):
        if positional:
            raise KeyError("named arguments only")
        return {"image": finish(named["image"].astype(np.float32) / 255)}

    x, _ = samples()
    write_images(tmp_path, x)
    run = fit(brightest_channel(), tmp_path, preprocessing=compose)
    np.testing.assert_allclose(run.transform(tmp_path), run.transform(x), atol=1e-5)


@pytest.mark.parametrize("workers", [0, 1])
def test_inputs_of_several_sizes(workers):
    model, (x, y) = brightest_channel(), samples()
    sized = [image[:, : 4 + i // 2 % 3] for i, image in enumerate(x)]
    run = fit(model, data.DataLoader(list(zip(sized, y, strict=True)), 8, num_workers=workers))
    np.testing.assert_array_equal(run.store_.indices, range(30))
    expected = [model(image[None]).max().item() for image in sized]
    np.testing.assert_allclose(run.store_.logits, expected, atol=1e-5)
    assert len(run.concepts.crops([0])[0]) == 8


def test_files_for_a_gpu_are_loaded_by_threads(tmp_path):
    x, _ = samples(count=300)
    write_images(tmp_path, x[:100])
    source = open_source(data.DataLoader(image_folder(tmp_path, lambda image: PLAIN(image)), 8))
    batches = list(source.batches(torch.device("cuda")))
    torch.testing.assert_close(torch.cat([batch.inputs for batch in batches]), x[:100])


def test_a_list_keeps_case_and_signs(tmp_path):
    x, y = samples(2)
    write_images(tmp_path, x)
    listed = tmp_path / "labels.csv"
    listed.write_text("00.png,b\n01.png,B\n02.png,NA")
    assert label_list(listed, None).classes == ["B", "NA", "b"]
    listed.write_text("00.png,cat\n01.png,Cat")
    with pytest.warns(UserWarning, match="line 2.*two classes"):
        assert label_list(listed, None).classes == ["Cat", "cat"]
    listed.write_text("\n".join(f"{i:02}.png,{2 * k - 1:+}" for i, k in enumerate(y.tolist())))
    model = brightest_channel(1)
    fit(model, listed, preprocessing=PLAIN).save(tmp_path / "run.h5")
    run = PCX.load(tmp_path / "run.h5", model)
    np.testing.assert_array_equal(run.predict(listed).label, 2 * y - 1)
    torch.testing.assert_close(run.concepts.training.inputs([0]), x[:1])
    np.testing.assert_array_equal(run.update(listed).store_.labels, y)


@pytest.mark.parametrize(
    "names",
    [
        ["1 star", "2 stars", "3 stars"],
        ["0 stars", "1 star"],
        ["50 limit", "30 zone", "4 way stop"],
        ["bottle", "label", "cap"],
        ["NA", "None", "null"],
    ],
)
def test_class_names_stay_whole(names, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(names))
    assert read_class_names(tmp_path / "names.txt") == names


def test_unclear_class_files_are_named(tmp_path):
    (file := tmp_path / "c.csv").write_text("1 cat\n2 dog")
    with pytest.warns(UserWarning, match="'1 cat'"):
        assert read_class_names(file) == ["cat", "dog"]
    for text, folders in (("0,1\n1,0", ["0", "1"]), ("index,folder,id\n0,a,5\n1,b,7", ["a", "b"])):
        file.write_text(text)
        with pytest.raises(PCXError, match="Head"):
            parse_classes(str(file), folders)
    with pytest.raises(PCXError, match="twice"):
        parse_classes("a=1,a=2", ["a"])


def test_a_folder_in_place_of_another_is_refused():
    require_same_numbering(["a", "b"], ["a", "b", "c"])
    with pytest.raises(PCXError, match="'d' in this data, but was 'c'"):
        require_same_numbering(["a", "b", "c"], ["a", "b", "d"])


@pytest.mark.parametrize("values", [[1, 2, 3], [30, 0, 10], [2, -1, 0]])
def test_any_integers_can_be_labels(values, tmp_path):
    (x, numbers), model = samples(), brightest_channel()
    y, classes = np.array(values)[numbers], dict(zip(values, range(3), strict=True))
    names = [f"class {value}" for value in sorted(values)]
    run = fit(model, x, y, classes=classes, class_names=names)
    for value in values:
        run.mark(value, 0, name=f"of {value}")
        assert f"class {value}" in str(run.explain(x[:1], value))
    run.save(tmp_path / "run.h5")
    for each in (run, PCX.load(tmp_path / "run.h5", model), fit(model, run.store_)):
        np.testing.assert_array_equal(each.predict(x).label, y)
    assert list(run.predict(x).class_name) == [f"class {value}" for value in y]
    assert list(run.predict(x).prototype_name) == [f"of {value}" for value in y]
    with pytest.raises(PCXError, match="the classes are"):
        fit(model, x, y + 100, classes=classes)


def test_big_endian_arrays():
    (x, y), model = samples(), brightest_channel()
    expected = fit(model, x, y).store_
    x, y = x.numpy().astype(">f4"), y.numpy().astype(">i4")
    for form in ((x, y), list(zip(x, y, strict=True)), iter([(x, y)])):
        store = fit(model, form).store_
        np.testing.assert_allclose(store.vectors(), expected.vectors(), atol=1e-6)
        np.testing.assert_array_equal(store.labels, expected.labels)


def test_a_bgr_model_is_drawn_in_true_colours(tmp_path):
    x, _ = samples()
    for i, picture in enumerate(pictures(x)):
        picture.save(tmp_path / f"{i:02}.png")
    bgr, model = replace(PLAIN, bgr=True), brightest_channel()
    run = fit(model, tmp_path, preprocessing=bgr, unlabelled=True)
    run.save(tmp_path / "run.h5")
    for each in (run, PCX.load(tmp_path / "run.h5", model)):
        (drawn,) = each.concepts.training.pictures([0])
        np.testing.assert_allclose(drawn, x[0].permute(1, 2, 0), atol=1e-5)
