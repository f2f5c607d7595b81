import pytest
from PIL import Image

from pcx import PCX, PCXError
from pcx.data.lists import label_list, read_class_names

CLEAN = "file,label\nimg/a 1.jpg,cat\nimg/b.png,dög\nmore/c.jpg,cat\n"


@pytest.fixture
def listed(tmp_path):
    for name in ("img/a 1.jpg", "img/b.png", "more/c.jpg", "more/twice.jpg", "img/twice.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (2, 2)).save(tmp_path / name)

    def read(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        found = label_list(tmp_path / "labels.csv", None)
        return found.samples, found.classes

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace(",", ";").replace("/", "\\"),
        "My labels, checked\n\n" + CLEAN.replace(",", "\t") + "\t\n\n",
        "sep=;\n" + CLEAN.replace(",", " ; "),
        CLEAN.partition("\n")[2],
        CLEAN.partition("\n")[2].replace(",", " "),
        CLEAN + CLEAN.replace("file", "FILE"),
        'No,Class,Path,Note\n1,cat,"IMG/A 1.JPG",\n2,do\u0308g,b,"x, y"\n3,cat,./more/c.jpg,\n',
    ],
)
def test_label_lists_as_people_save_them(listed, text, tmp_path):
    files = [str(tmp_path / name) for name in ("img/a 1.jpg", "img/b.png", "more/c.jpg")]
    assert listed(text) == (list(zip(files, [0, 1, 0], strict=True)), ["cat", "dög"])


def test_numbers_are_the_labels_themselves(listed):
    samples, names = listed("b.png;217,0\nc.jpg;3\n")
    assert ([label for _, label in samples], names) == ([217, 3], None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "gone.jpg,cat", "line 5: 'gone.jpg' matches 0 images"),
        ("gone,cat\nb,dog\nc,cat", "line 1: 'gone' matches 0 images"),
        (CLEAN + "twice.jpg,cat", "matches 2 images"),
        (CLEAN + "b.png,cat", "two labels, on lines 3 and 5"),
        (CLEAN.replace("dög", ""), "line 3.*has no label"),
        (CLEAN.replace("dög", "#N/A"), "line 3.*has no label"),
        ("b.png,1,2\nc.jpg,0,3", "Head one 'label'"),
        ("b.png;1\nc.jpg;1.000", "line 2: '1.000' is not a class number"),
        ("", "No column"),
    ],
)
def test_unclear_lists_name_the_cause(listed, text, cause):
    with pytest.raises(PCXError, match=cause):
        listed(text)


def test_other_encodings_are_named(listed):
    for encoding in ("cp1252", "utf-16"):
        with pytest.raises(PCXError, match="UTF-8"):
            listed(CLEAN, encoding)


@pytest.mark.parametrize(
    "text",
    [
        "cat\ntench, Tinca\n",
        '\ufeffOur classes\r\n\r\nClass Name\r\ncat\r\n"tench, Tinca"\r\n\r\n',
        "Title;\nid;NAME\n2;tench, Tinca\n1;cat\n",
        ',id,name\n0,1,"tench, Tinca"\n1,0,cat',
        "1 tench, Tinca\n0 cat",
        "cat\t0.0\ntench, Tinca\t1.0",
    ],
)
def test_class_names_as_people_save_them(text, tmp_path):
    (tmp_path / "names.txt").write_bytes(text.encode())
    assert read_class_names(tmp_path / "names.txt") == ["cat", "tench, Tinca"]


def test_a_list_gives_the_run_of_its_folders(model, folder, tmp_path):
    files = sorted(folder.rglob("*.png"))
    rows = (f"{file.relative_to(tmp_path)},{file.parent.name[0]}" for file in files)
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    (tmp_path / "names.txt").write_text("\n".join("=abcdefghi"))
    run = PCX(model, class_names=tmp_path / "names.txt").fit(tmp_path / "labels.csv")
    assert (run.fit_.outlier_score == PCX(model).fit(folder).fit_.outlier_score).all()
    run.save(tmp_path / "run.h5")
    assert PCX.load(tmp_path / "run.h5").plot.prototypes("=").axes


def test_numbers_are_not_taken_for_images(listed, tmp_path):
    for number in range(6):
        Image.new("RGB", (2, 2)).save(tmp_path / f"img/{number}.png")
    expected = [(str(tmp_path / "img/4.png"), 1), (str(tmp_path / "img/5.png"), 0)]
    for text in (",file,label\n0,4.png,1\n1,5.png,0", "1,img/4.png\n0,img/5.png", "y,id\n1,4\n0,5"):
        assert listed(text)[0] == expected
    with pytest.raises(PCXError, match="Head one 'file'"):
        listed("1,4\n0,5")


def test_a_class_without_its_number_is_named(tmp_path):
    (tmp_path / "names.csv").write_text("label,name\nn/a,cat\n1,dog\n2,ant")
    with pytest.raises(PCXError, match="line 2: 'n/a' is not a class number"):
        read_class_names(tmp_path / "names.csv")
