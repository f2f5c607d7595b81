"""Validating a sentiment classifier's predictions. Needs `transformers`, and downloads 270 MB."""

from itertools import product

import pcx

things = ["film", "plot", "acting", "music", "ending", "script", "cast", "dialogue"]
words = [["dull", "awful", "a mess", "tiresome"], ["superb", "moving", "a joy", "clever"]]
forms = ["The {} is {}.", "I thought the {} was {}.", "Frankly, this {} is {}!"]
reviews = [
    (form.format(thing, word), label)
    for label in (0, 1)
    for form, thing, word in product(forms, things, words[label])
]
texts, labels = map(list, zip(*reviews, strict=True))
run = pcx.PCX("distilbert/distilbert-base-uncased-finetuned-sst-2-english").fit(texts, labels)
print(run.factors("NEGATIVE").attrs["sentence"])

new = ["The story is clever.", "The photography is dull.", "Tighten the bolt to 12 Nm."]
result = run.predict(new)
print(result.to_frame().assign(text=new)[["text", "class_name", "p_value", "is_outlier"]].round(3))
print(run.explain(result[1]))
