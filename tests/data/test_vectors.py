import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from pcx import PCXError, Preprocessing
from pcx.data.labels import label_tensor
from pcx.data.opening import open_source, with_labels

CPU = torch.device("cpu")
HOT = [[1, 1], [0, 1], [0, 0]]


@pytest.fixture
def listed(tmp_path):
    for name in "abc":
        Image.new("RGB", (2, 2)).save(tmp_path / f"{name}.png")

    def read(text):
        (tmp_path / "labels.csv").write_text(text.replace("/", "\n"))
        return open_source(tmp_path / "labels.csv", None, Preprocessing(2))

    return read


@pytest.mark.parametrize(
    ("text", "labels", "names"),
    [
        ("file,cat,dog/a,1,1/b,0,1/c,0,0", HOT, ["cat", "dog"]),
        (",id,cat,note,dog/0,a,TRUE,x,1.0/1,b,FALSE,y,1.0/2,c,0,z,0", HOT, ["cat", "dog"]),
        ("file,0,1/a,1,1/b,0,1/c,0,0", HOT, ["0", "1"]),
        ("file,tags/a,dog | cat/b,dog/c,", HOT, ["cat", "dog"]),
        ('file;tags/a;"dog;cat"/b;dog/c;', HOT, ["cat", "dog"]),
        ("a.png,0|2/b.png,2|1", [[1, 0, 1], [0, 1, 1]], None),
        ("file,name/a,cat; small/b,dog", [0, 1], ["cat; small", "dog"]),
        ("file;age/a;1,5/b;-2/c;1,250", [1.5, -2, 1.25], ["age"]),
        ("file,age/a,31/b,7", [31, 7], None),
        ("a.png,1.250/b.png,2e-1", [1.25, 0.2], None),
        ("file,x,y/a,1,2.5/b,3,4", [[1, 2.5], [3, 4]], ["x", "y"]),
        ("a.png\t0,5\t1,5/b.png\t2\t3", [[0.5, 1.5], [2, 3]], None),
    ],
)
def test_lists_of_several_labels_and_of_numbers(listed, text, labels, names):
    source = listed(text)
    assert source.class_names == names
    np.testing.assert_allclose(source.some_labels(9), labels)
    np.testing.assert_allclose(label_tensor(source.load(source.indices), CPU), labels)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,cat,dog/a,1,/b,0,1", "line 2.*has no label"),
        ("file,age/a,1.5/b,old/c,2", "line 3: 'old' is not a number"),
        ("file;age/a;1,5/b;1.250", "line 3: '1.250'.*thousands"),
        ("file,age/a,1,5/b,2,5", "give each a heading"),
        ("file,breed,age/a,pug,1/b,pug,2", "Head one 'label'"),
    ],
)
def test_unclear_numbers_are_refused(listed, text, cause):
    with pytest.raises(PCXError, match=cause):
        listed(text)


@pytest.mark.parametrize("y", [HOT, [0.5, -1.0, 2.0], pd.DataFrame({"a": True, "b": [0, 1, 0]})])
def test_files_take_any_y(listed, y):
    plain = listed("a.png,0/b.png,1/c.png,0")
    source, expected = with_labels(plain, y), np.asarray(y, float)
    assert (source.some_labels(3) == expected).all()
    assert (label_tensor(source.load([0, 1, 2]), CPU).numpy() == expected).all()
    assert (source.first_checksums(3) != plain.first_checksums(3)).all()


def test_some_labels_come_from_all_over_and_use_nothing_up():
    x, y = torch.zeros(9, 4), torch.arange(9.0)
    for data in ((x, y), list(zip(x, y, strict=True))):
        assert open_source(data).some_labels(3).tolist() == [0, 4, 8]
    stream = open_source(iter([(x[:2], y[:2]), (x[2:], y[2:])]))
    assert stream.some_labels(3).tolist() == [0, 1]
    assert sum(len(batch.indices) for batch in stream.batches(CPU)) == 9
    assert open_source(x).some_labels(3) is None
    lists = open_source([(x[0], [1, 1]), (x[1], [0, 1])])
    assert label_tensor(lists.load([0, 1]), CPU).tolist() == HOT[:2]
