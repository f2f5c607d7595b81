"""Small stand-ins for the models of a hub."""

import copy
import zlib
from functools import cache
from itertools import product

import numpy as np
import torch
from torch.nn import functional

from pcx.data.tokens import Tokenizer

THINGS = ["film", "plot", "acting", "music", "ending", "cast"]
OPINIONS = [["dull", "awful", "tiresome"], ["superb", "moving", "clever"]]
FORMS = ["the {} is {}.", "i thought the {} was {}, frankly.", "what a {1} {0}!"]


class ColourEncoder:
    """Sees a fish in red, grass in green, a dog in blue and a watermark in white."""

    def __init__(self):
        self.pictures = 0
        self.colours = {"fish": [1, 0, 0], "grass": [0, 1, 0], "dog": [0, 0, 1]}
        self.colours |= {"watermark": [1, 1, 1], "nothing": [0, 0, 0]}

    def embed_patches(self, pictures):
        self.pictures += len(pictures)
        x = torch.tensor(np.array(pictures)).permute(0, 3, 1, 2)
        patches = functional.adaptive_avg_pool2d(x, 4).permute(0, 2, 3, 1).numpy()
        distances = np.linalg.norm(patches[..., None, :] - [*self.colours.values()], axis=-1)
        return self.embed_texts(list(self.colours))[distances.argmin(-1)]

    def embed_texts(self, texts):
        things = (text.removesuffix(".").split(" of ")[-1].removeprefix("a ") for text in texts)
        seeds = (zlib.crc32(thing.encode()) for thing in things)
        return np.array([np.random.default_rng(seed).normal(size=256) for seed in seeds])


def reviews():
    rows = [
        (form.format(thing, word), label)
        for form, thing, label in product(FORMS, THINGS, (0, 1))
        for word in OPINIONS[label]
    ]
    return tuple(map(list, zip(*rows, strict=True)))


def word_pieces():
    from tokenizers.implementations import BertWordPieceTokenizer
    from transformers import PreTrainedTokenizerFast

    special = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]"}
    words = "the is i thought was frankly what a . , ! < > b dull awful tire ##some"
    tokens = [*special.values(), *words.split(), *THINGS, *OPINIONS[1]]
    return PreTrainedTokenizerFast(
        tokenizer_object=BertWordPieceTokenizer({x: i for i, x in enumerate(tokens)})._tokenizer,
        model_max_length=32,
        model_input_names=["input_ids", "attention_mask"],
        **{f"{kind}_token": token for kind, token in special.items()},
    )


@cache
def _trained_bert():
    from transformers import BertConfig, BertForSequenceClassification

    tokenizer, (texts, labels) = word_pieces(), reviews()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, id2label={0: "bad", 1: "good"}, **sizes
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = BertForSequenceClassification(config).eval()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    tokens = tokenizer(texts, padding=True, return_tensors="pt")
    for _ in range(60):
        optimiser.zero_grad()
        model(**tokens, labels=torch.tensor(labels)).loss.backward()
        optimiser.step()
    return model


def sentiment_model(with_tokenizer=True):
    model = copy.deepcopy(_trained_bert())
    if with_tokenizer:
        model.preprocessing = Tokenizer(word_pieces())
    return model


def scenes(count=120):
    """Red squares on green or on black, and blue ones on black, with a network that reads colours.

    Green counts a little for the first class, as context does.
    """
    generator = torch.Generator().manual_seed(0)
    x, y = torch.zeros(count, 3, 16, 16), torch.arange(count) % 2
    on_grass = torch.arange(count) % 4 == 0
    x[on_grass, 1, 12:] = 0.8
    for sample, (row, column) in enumerate(torch.randint(2, (count, 2), generator=generator)):
        x[sample, 2 * y[sample], 4 * row : 4 * row + 8, 8 * column : 8 * column + 8] = 0.8
    x += 0.2 * torch.rand(x.shape, generator=generator)
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 3, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
    )
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(3)[..., None, None].expand(3, 3, 4, 4) / 16)
        model[0].bias.fill_(-0.3)
        model[4].weight.copy_(torch.tensor([[12.0, 4, 0], [0, 0, 12]]))
        model[4].bias.zero_()
    return model, x, y, on_grass
