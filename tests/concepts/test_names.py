import importlib.util
import re

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from sklearn.preprocessing import normalize

import pcx
from pcx.cli.main import app
from pcx.concepts.names import encoders, naming
from pcx.concepts.names.choice import name_group
from pcx.concepts.names.vocabulary import Vocabulary, as_words, embed_words
from pcx.errors import DataError, ModelError
from tests.stand_ins import ColourEncoder, scenes, word_pieces


def described(names=("tench", "pug"), **options):
    model, x, y, _ = scenes()
    return pcx.PCX(model, class_names=names).fit(x, y).describe(ColourEncoder(), **options)


@pytest.mark.parametrize("class_names", [("tench", "pug"), ("n01440764", "class_2")])
def test_objects_and_context_are_named(class_names):
    run = described(class_names)
    table = run.factors(0)
    is_grass = run.concepts.factors.of(0).directions.argmax(1) == 1
    assert table["name"].tolist() == np.where(is_grass, "grass", "fish").tolist()
    assert table["is_context"].tolist() == is_grass.tolist()
    np.testing.assert_allclose(table["context_share"], is_grass, atol=0.2)
    assert re.match(r".*: “fish” \(8\d%\), “grass” \(1\d%, context\);", repr(table))
    assert any("more “grass”" in text for text in run.prototypes(0)["description"])
    assert "machine's guesses" in repr(run.explain(0))


def test_a_users_name_wins_and_words_may_be_added():
    run = described().name_factor(1, 0, "my pug").describe(ColourEncoder())
    assert run.factors(1).loc[0, ["name", "named_by"]].tolist() == ["my pug", "user"]
    assert "my pug (" in run.factors(1).attrs["sentence"]
    encoder = ColourEncoder()
    encoder.colours["quokka"] = encoder.colours.pop("dog")
    assert set(run.describe(encoder).factors(1)["name"]) <= {"my pug", ""}  # it abstains
    assert set(run.describe(encoder, ["quokka"]).factors(1)["name"][1:]) <= {"quokka"}
    assert run.name_factor(1, 0, "").factors(1)["name"][0] == "quokka"


def test_search_by_words_or_picture_needs_no_second_pass(tmp_path):
    described().save(tmp_path / "run.h5")
    run, encoder = pcx.PCX.load(tmp_path / "run.h5"), ColourEncoder()
    with pytest.raises(ModelError, match="Pass it as encoder="):
        run.search("grass")
    for query, best in (("grass", (0, "grass")), (Image.new("RGB", (9, 9), "blue"), (1, "dog"))):
        found = run.search(query, encoder)
        assert (found["label"][0], found["name"][0]) == best
        assert found["score"].is_monotonic_decreasing
    assert encoder.pictures == 1
    with pytest.raises(DataError, match="Search for words"):
        run.search(" ")


def test_a_group_is_named_only_by_what_truly_sets_it_apart():
    vocabulary, rng = Vocabulary.of(ColourEncoder()), np.random.default_rng(0)
    groups = [rng.normal(size=(50, len(vocabulary.names))) for _ in range(40)]
    assert sum(name_group(x[:10], x[10:], vocabulary) != "" for x in groups) <= 5
    groups[0][:10, vocabulary.names.index("watermark")] += 3
    assert name_group(groups[0][:10], groups[0][10:], vocabulary) == "watermark"


def test_a_finding_is_named():
    model, x, y, _ = scenes(240)
    y[1:25:2] = 0
    run = pcx.PCX(model).fit(x, y).describe(ColourEncoder())
    assert run.audit().findings.query("kind == 'mislabelled'")["name"].tolist() == ["dog"]


def test_without_the_extra_the_report_and_the_error_say_how_to_get_it(tmp_path, monkeypatch):
    model, x, y, _ = scenes()
    run = pcx.PCX(model).fit(x, y)
    assert "extra `names`" in run.report(tmp_path / "r.html").read_text()
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ModelError, match=r"\.\[names\]"):
        run.describe()


def test_signals_and_other_encoders_are_refused():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    with pytest.raises(DataError, match="only name the factors of images"):
        pcx.PCX(model).fit(torch.rand(40, 4)).describe()
    for encoder, message in ((3, "embed_patches"), ("../x", "no hub name")):
        with pytest.raises(ModelError, match=message):
            described().describe(encoder)


def test_folder_names_become_words():
    names = ["001.Black_footed_Albatross", "n01440764", "7", "class_3", "A"]
    assert list(map(as_words, names)) == ["Black footed Albatross", "", "", "", ""]


def test_the_commands_name_once_and_keep_the_names(tmp_path, monkeypatch, capsys):
    (model, x, y, _), encoder = scenes(), ColourEncoder()
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (tmp_path / f"data/{label}").mkdir(parents=True, exist_ok=True)
        pixels = (255 * image).byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(tmp_path / f"data/{label}/{index}.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(naming, "load_encoder", lambda *_: encoder)
    preprocessing = pcx.Preprocessing(16, 16, (0.0,) * 3, (1.0,) * 3)
    pcx.PCX(model, preprocessing=preprocessing).fit("data").save("run.h5")

    def command(line):
        app(line.split(), standalone_mode=False)
        return capsys.readouterr().out

    assert "0: factor 0" in command("factors run.h5")
    assert "“grass”" in command("factors run.h5 --names")
    embedded = encoder.pictures
    command("mark run.h5 --label 0 --factor 0 --name body")
    assert "body (" in command("factors run.h5 --label 0 --out f.png")
    assert "dog" in command("factors run.h5 --search dog").splitlines()[1]
    command("report run.h5 --names")
    assert "“grass”" in (tmp_path / "report.html").read_text("utf-8")
    assert encoder.pictures == embedded


def test_open_clip_patches_and_shortened_texts_equal_the_naive_form(monkeypatch):
    vision = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2}
    clip = open_clip.CLIP(16, vision, {"width": 32, "heads": 2, "layers": 2})
    clip.visual.preprocess_cfg = {"mean": (0.5,) * 3, "std": (0.2,) * 3}
    monkeypatch.setattr(open_clip, "create_model", lambda _: clip)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    encoder, texts = encoders._OpenClip("owner/name", "cpu"), ["a dog", "a far longer phrase"]
    expected = clip.encode_text(open_clip.tokenize(texts), normalize=True).detach()
    np.testing.assert_allclose(encoder.embed_texts(texts), expected, atol=1e-5)
    singly = np.vstack([embed_words(encoder, [text]) for text in texts])
    np.testing.assert_allclose(embed_words(encoder, texts), singly, atol=1e-5)

    picture, block, read = torch.rand(32, 32, 3), clip.visual.transformer.resblocks[-1], []
    with block.ln_1.register_forward_hook(lambda *call: read.append(call[2][0, 1:])):
        clip.visual((picture.permute(2, 0, 1)[None] - 0.5) / 0.2)
    values = read[0] @ block.attn.in_proj_weight[128:].T + block.attn.in_proj_bias[128:]
    expected = clip.visual.ln_post(block.attn.out_proj(values)) @ clip.visual.proj
    found = encoder.embed_patches([picture.numpy()])
    np.testing.assert_allclose(found.reshape(16, 16), expected.detach(), atol=1e-4)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_encoders_of_transformers_equal_their_own_features(family, tmp_path, monkeypatch):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 2}
    config = getattr(transformers, f"{family}Config")(
        text_config=tower | {"max_position_embeddings": 12, "eos_token_id": 3},
        vision_config=tower | {"image_size": 16, "patch_size": 8},
    )
    model, tokenizer = getattr(transformers, f"{family}Model")(config).eval(), word_pieces()
    for part in (model, getattr(transformers, f"{family}ImageProcessor")()):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    encoder, texts = encoders._Transformers(str(tmp_path), "cpu"), ["the film", "what a dull plot"]
    tokens = tokenizer(texts, padding="max_length", max_length=12, return_tensors="pt")["input_ids"]
    expected = model(tokens, torch.rand(1, 3, 16, 16)).text_embeds.detach()
    np.testing.assert_allclose(normalize(encoder.embed_texts(texts)), expected, atol=1e-5)
    assert encoder.embed_patches([np.ones((5, 9, 3))] * 3).shape == (3, 2, 2, expected.shape[1])
