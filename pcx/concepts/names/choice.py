"""Choosing a word for an embedding, or abstaining. Arrays in, words out."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import stats

from pcx.concepts.names.vocabulary import ANY_KIND, Vocabulary

_NEARLY_AS_GOOD = 0.85  # of the best score: a part is then the more telling name
_FAR_WORSE = 0.6  # likewise: such a word is no name
_SPECIAL = 1.5  # times a part's usual score among the class's factors
_MOSTLY = 0.75  # of a factor's relevance, in the surroundings
# A single patch is matched too loosely to tell other things from the class's object.
_SURROUNDINGS = ("scene", "artifact", "people", "furniture", "plant")


class ClassWord(NamedTuple):
    """A class's own name, which is "" unless it is made of words."""

    name: str
    embedding: np.ndarray


def chance_level(scores: np.ndarray) -> np.ndarray:
    """What the best of so many unrelated words would score. Words are on the last axis."""
    return scores.mean(-1) + stats.norm.isf(1 / scores.shape[-1]) * scores.std(-1)


def off_the_object(patches: np.ndarray, vocabulary: Vocabulary, own: ClassWord) -> np.ndarray:
    """For each kind that a class may be: which patches match its surroundings better than it."""
    scores = patches @ vocabulary.embeddings.T
    as_class = patches @ own.embedding if own.name else -np.inf
    is_around, found = np.isin(vocabulary.kinds, _SURROUNDINGS) & ~vocabulary.is_part, []
    for kind in vocabulary.kinds_of_things:
        is_ours = vocabulary.kinds == kind
        theirs = scores[..., ~is_ours & is_around].max(-1)
        found.append(theirs > np.maximum(scores[..., is_ours].max(-1), as_class))
    return np.array(found)


def plain_word(
    embeddings: np.ndarray, shares: np.ndarray, vocabulary: Vocabulary, own: ClassWord
) -> int:
    """Find the thing that a class is, such as "bird": by its name, and by what its evidence shows.

    The name settles the kind, since the evidence may be mostly context.
    """
    scores = embeddings @ vocabulary.embeddings.T
    evidence = np.where(vocabulary.is_part, -np.inf, shares.clip(0) @ scores)
    if own.name and (embeddings @ own.embedding > chance_level(scores)).any():
        by_name = vocabulary.embeddings @ own.embedding
        kind = vocabulary.kinds[(by_name + evidence).argmax()]
        return int(np.where(vocabulary.kinds == kind, evidence, -np.inf).argmax())
    is_object = ~np.isin(vocabulary.kinds, ("scene", "artifact"))
    return int(np.where(is_object, evidence, -np.inf).argmax())


def name_factors(
    embeddings: np.ndarray,
    context_shares: np.ndarray,
    plain: int,
    vocabulary: Vocabulary,
    own: ClassWord,
) -> tuple[list[str], list[bool]]:
    """Give each factor of a class a name or "", and say whether it is context.

    `embeddings` has the shape (3, factors, width): from the whole sample, and from each half of
    it. A name must beat chance in all three.
    """
    names = [*vocabulary.names, own.name or vocabulary.names[plain]]
    as_class = own.embedding if own.name else vocabulary.embeddings[plain]
    all_scores = embeddings @ np.vstack([vocabulary.embeddings, as_class]).T
    is_sure = (all_scores > chance_level(all_scores)[..., None]).all(0)
    is_ours = np.append(vocabulary.kinds == vocabulary.kinds[plain], True)
    fits_any = np.append(vocabulary.kinds == ANY_KIND, False)
    is_part = np.append(vocabulary.is_part, False)
    is_plain, is_own = np.arange(len(names)) == np.array([[plain], [len(names) - 1]])
    is_known = bool(own.name) and is_sure[:, -1].any()
    ours, theirs = (all_scores[0][:, words].max(1) for words in (is_ours, ~is_ours & ~is_part))
    is_context = ours < _NEARLY_AS_GOOD * theirs
    is_context |= (context_shares > _MOSTLY) & (theirs > _FAR_WORSE * ours)
    usual = np.median(all_scores[0, ~is_context], axis=0) if not is_context.all() else 0

    found = []
    for scores, sure, context in zip(all_scores[0], is_sure, is_context, strict=True):
        if context:
            choices = [~is_ours & (fits_any | ~is_part)]
        else:
            best = scores[is_ours | fits_any].max()
            is_special = (scores >= _SPECIAL * usual) & (scores >= _FAR_WORSE * best)
            is_telling = is_special | (scores >= _NEARLY_AS_GOOD * best)
            parts = is_part & (is_ours | fits_any) & is_telling
            wholes = [is_own, is_plain] if is_known else [is_ours]
            choices = [parts, *(each & (scores >= _FAR_WORSE * best) for each in wholes)]
        chosen = next((each & sure for each in choices if (each & sure).any()), None)
        found.append("" if chosen is None else names[np.where(chosen, scores, -np.inf).argmax()])
    is_context &= np.array(list(map(bool, found))) | (context_shares > 0.5)  # a guess is too little
    return found, is_context.tolist()


def name_group(inside: np.ndarray, outside: np.ndarray, vocabulary: Vocabulary) -> str:
    """Find the word that sets some pictures apart. A row has a picture's score for each word."""
    if min(len(inside), len(outside)) < 2:
        return ""
    with warnings.catch_warnings(action="ignore"):  # of words on which all pictures agree
        p_values = stats.ttest_ind(inside, outside, alternative="greater").pvalue
    gains = np.where(p_values < 0.05 / len(p_values), inside.mean(0) - outside.mean(0), 0)
    return vocabulary.names[gains.argmax()] if gains.any() else ""
