"""Validating a sentiment classifier's predictions. Needs `transformers`, and downloads 270 MB."""

from itertools import product

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import pcx

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model = AutoModelForSequenceClassification.from_pretrained(NAME)
tokenizer = AutoTokenizer.from_pretrained(NAME)


def tokens(texts):
    return tokenizer(texts, padding=True, return_tensors="pt")


things = ["film", "plot", "acting", "music", "ending", "script", "cast", "dialogue"]
words = [["dull", "awful", "a mess", "tiresome"], ["superb", "moving", "a joy", "clever"]]
forms = ["The {} is {}.", "I thought the {} was {}.", "Frankly, this {} is {}!"]
reviews = [
    (form.format(thing, word), label)
    for label in (0, 1)
    for form, thing, word in product(forms, things, words[label])
]
texts, labels = map(list, zip(*reviews, strict=True))
run = pcx.PCX(model, class_names=["negative", "positive"]).fit({**tokens(texts), "labels": labels})

new = ["The story is clever.", "The photography is dull.", "Tighten the bolt to 12 Nm."]
result = run.predict(tokens(new)).to_frame().assign(text=new)
print(result[["text", "class_name", "p_value", "is_outlier"]].round(3))
