from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import pcx
from pcx.cli.main import app
from pcx.data.tokens import Tokenizer
from pcx.errors import DataError
from pcx.model import loading
from tests.stand_ins import OPINIONS, reviews, sentiment_model, word_pieces

TEXTS, LABELS = reviews()


@pytest.fixture(scope="module")
def run():
    return pcx.PCX(sentiment_model(False), tokenizer=word_pieces()).fit(TEXTS, LABELS)


def test_strings_give_what_their_tokens_give(run):
    tokens = word_pieces()(TEXTS, padding=True, return_tensors="pt")
    by_tokens = pcx.PCX(sentiment_model(False)).fit({**tokens, "labels": torch.tensor(LABELS)})
    np.testing.assert_allclose(run.store_.vectors(), by_tokens.store_.vectors(), atol=1e-4)
    assert run.class_names_ == by_tokens.class_names_ == ["bad", "good"]
    assert run.predict("what a superb film!").class_name.tolist() == ["good"]
    alone, padded = (run.transform(texts)[0] for texts in (TEXTS[0], [TEXTS[0], TEXTS[40]]))
    np.testing.assert_allclose(alone, padded, atol=1e-4)


@pytest.mark.parametrize(
    "data",
    [
        (TEXTS, LABELS),
        (np.array(TEXTS), np.array(["bad", "good"])[LABELS]),
        list(zip(TEXTS, LABELS, strict=True)),
        pd.DataFrame({"id": range(108), "review": TEXTS, "label": LABELS}, index=range(5, 113)),
        (pd.Series(TEXTS, index=range(5, 113)), pd.Series(LABELS, index=range(5, 113))),
        [{"sentence": x, "source": "web", "label": y} for x, y in zip(TEXTS, LABELS, strict=True)],
        DataLoader(list(zip(TEXTS, LABELS, strict=True)), 8, shuffle=True),
    ],
    ids=["pair", "arrays", "rows", "frame", "series", "dicts", "loader"],
)
def test_every_form_gives_the_same(data, run):
    other = pcx.PCX(sentiment_model()).fit(data)
    np.testing.assert_allclose(other.store_.vectors(), run.store_.vectors(), atol=1e-4)
    assert other.store_.labels.tolist() == LABELS


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_table_as_spreadsheets_save_it(separator, run, tmp_path):
    table = pd.DataFrame({"Label": LABELS, "TEXT": TEXTS}).to_csv(sep=separator, index=False)
    (tmp_path / "t.csv").write_text(f"My reviews\n\n{table}\n", "utf-8-sig")
    other = pcx.PCX(sentiment_model()).fit(str(tmp_path / "t.csv"))
    np.testing.assert_allclose(other.store_.vectors(), run.store_.vectors(), atol=1e-4)
    assert len(other.predict(str(tmp_path / "t.csv"))) == 1  # a user's text never opens a file
    assert len(other.predict(tmp_path / "t.csv")) == len(TEXTS)


def test_bad_text_is_refused_with_its_cause(run, tmp_path):
    (tmp_path / "t.csv").write_text("label,text\n1,good, very\n")
    problems = {
        "Text 1 is nan": pd.Series(["a film", float("nan")]),
        "all hold text": pd.DataFrame({"premise": ["a"], "hypothesis": ["b"]}),
        "too many cells": tmp_path / "t.csv",
    }
    for message, data in problems.items():
        with pytest.raises(DataError, match=message):
            run.predict(data)
    with pytest.raises(DataError, match="tokenizer="):
        pcx.PCX(sentiment_model(False)).fit(TEXTS, LABELS)
    with pytest.warns(UserWarning, match="cut after 32 tokens"):
        run.predict("a film " * 40)


def test_tokens_come_back_as_words():
    tokenizer = Tokenizer(word_pieces())
    ids = tokenizer(["the plot is tiresome!", "a film " * 6])["input_ids"][0]
    passage = tokenizer.passage(ids)
    assert str(passage) == "the plot is tiresome!"
    heatmap = passage.padded(np.arange(8.0))
    assert passage.with_heatmap(heatmap).words()[3] == (" tiresome", 5)


def test_factors_are_called_by_their_words_and_shown_in_them(run, tmp_path):
    for label, opinions in enumerate(OPINIONS):
        assert set(", ".join(run.factors(label)["name"]).split(", ")) >= set(opinions)
    explanation = run.explain("the music is awful.")
    assert explanation.factor_maps.sum(0).argmax() == 4
    assert "comes most from 'awful'" in repr(explanation)
    figures = [explanation.plot(), explanation.plot(2, "concepts"), run.plot.factors("bad")]
    figures += [run.plot.prototypes(1), run.plot.concepts(0), run.plot.heatmaps(3, [0])]
    for figure in figures:
        assert any(text.get_text() in ("the", "a") for ax in figure.axes for text in ax.texts)
    hostile = pcx.PCX(sentiment_model()).fit([f"<b> {text}" for text in TEXTS], LABELS)
    page = hostile.report(tmp_path / "r.html").read_text("utf-8")
    assert 'awful","#' in page
    assert "\\u003c" in page and "<b>" not in page


def test_the_commands_read_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "_from_hub", lambda *_: sentiment_model())
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv("t.csv")
    model = ["--model", "owner/bert"]
    app(["fit", "--data", "t.csv", *model], standalone_mode=False)
    app(["predict", "run.h5", "t.csv", "--out", "p.csv", *model], standalone_mode=False)
    assert pd.read_csv("p.csv")["label"].tolist() == LABELS
    words = ["explain", "run.h5", "what a dull film!", "--data", "t.csv", "--out", "why.png"]
    app([*words, *model], standalone_mode=False)
    assert "The model predicts bad, mainly from" in capsys.readouterr().out
    assert Path("why.png").exists()
