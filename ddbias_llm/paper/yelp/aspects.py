"""Ten aspect scores from a restaurant's English reviews.

A review is split into clauses. Each clause gets its aspects from keywords, and its polarity from a `Sentiment`. The
scores are the shares of reviews that are positive, and negative, on each of five aspects.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from ddbias_llm.learner import Array

ASPECTS = ("food", "service", "price", "ambience", "misc")
SCORES = tuple(f"{aspect}_{side}" for aspect in ASPECTS for side in ("pos", "neg"))
MAX_REVIEW_CHARACTERS = 5000  # Yelp's own limit
NEUTRAL = 0.05  # A review whose polarities add up to no more than this takes no side.

Sentiment = Callable[[Sequence[str]], Array]  # clauses -> polarities from -1 to 1

_KEYWORDS = {
    "food": """food meal dish cuisine menu entree entrée appetizer starter dessert course portion taste tasted tasty
        tasting tasteless flavor flavour flavorful flavorless delicious yummy bland fresh stale salty greasy soggy spicy
        cooked overcooked undercooked cooking seasoned seasoning inedible chef ingredient sauce soup salad steak filet
        beef pork lamb veal chicken duck rib meat burger sandwich pizza pasta risotto noodle rice sushi taco burrito
        curry seafood fish salmon shrimp scallop lobster crab oyster bread cheese egg bacon fries potato vegetable
        cake pie chocolate buffet wine beer cocktail coffee""",
    "service": """service server waiter waitress waitstaff staff host hostess manager management owner bartender
        sommelier employee cashier maitre friendly unfriendly attentive inattentive rude courteous polite helpful
        professional unprofessional accommodating welcoming knowledgeable prompt promptly slow wait waited waiting
        greeted ignored rushed treated seated hospitality""",
    "price": """price priced pricing pricey pricy overpriced expensive inexpensive cheap cheaper affordable cost costly
        value worth money dollar buck bill charge charged overcharged deal bargain""",
    "ambience": """ambience ambiance atmosphere decor décor decorated decoration interior setting vibe environment
        surroundings view patio room space lighting lit music cozy cosy romantic charming elegant intimate comfortable
        uncomfortable cramped crowded clean dirty noisy noise loud quiet""",
}
_ASPECT_OF = {
    word + ending: ASPECTS.index(aspect)
    for aspect, words in _KEYWORDS.items()
    for word in words.split()
    for ending in ("", "s", "es")
}
_WORD = re.compile(r"[^\W\d]+")
_AMOUNT = re.compile(r"\$\s?\d")
_SENTENCE_END = re.compile(r"[.!?]+(?!\d)|\n+")
_CONTRAST = re.compile(r";|\s-+\s|\b(?:but|however|although|though|except|yet|while)\b", re.IGNORECASE)
_LIST = re.compile(r",|\band\b")


TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAUGHT_CLAUSES = 20_000

_PHRASES = HashingVectorizer(
    ngram_range=(1, 2), token_pattern=r"[\w']+", n_features=2**18, alternate_sign=False, binary=True
)


def restaurant_scores(restaurants: Sequence[Sequence[str]], sentiment: Sentiment) -> Array:
    """Return the `SCORES` of each restaurant, as percentages of its reviews."""
    polarities = review_polarities([review for reviews in restaurants for review in reviews], sentiment)
    sides = np.stack([polarities > 0, polarities < 0], axis=-1).reshape(len(polarities), len(SCORES))
    ends = np.cumsum([len(reviews) for reviews in restaurants])
    return np.array([100 * own.mean(0) for own in np.split(sides, ends[:-1])]).round()


def review_polarities(reviews: Sequence[str], sentiment: Sentiment) -> Array:
    """Return an array [reviews, aspects]: 1 where a review is positive on balance, -1 if negative, and else 0."""
    found = [(index, *clause) for index, review in enumerate(reviews) for clause in clauses(review)]
    totals = np.zeros((len(reviews), len(ASPECTS)))
    if found:
        for (index, _, aspects), polarity in zip(found, sentiment([text for _, text, _ in found]), strict=True):
            totals[index, list(aspects)] += polarity
    return np.sign(totals) * (np.abs(totals) > NEUTRAL)


def clauses(review: str) -> Iterator[tuple[str, set[int]]]:
    """Yield each clause with the indices of its aspects. One that names none continues its sentence's last topic.

    >>> [(text, [ASPECTS[n] for n in found]) for text, found in clauses("Great food, rude staff. Never again")]
    [('Great food', ['food']), ('rude staff', ['service']), ('Never again', ['misc'])]
    """
    for sentence in _SENTENCE_END.split(review[:MAX_REVIEW_CHARACTERS]):
        topic = {ASPECTS.index("misc")}
        for part in _CONTRAST.split(sentence):
            for clause in _by_topic(part):
                if _WORD.search(clause):
                    topic = _named(clause) or topic
                    yield clause.strip(), topic


def _named(text: str) -> set[int]:
    """Return the indices of the aspects that a text names. An amount of dollars names the price."""
    found = {_ASPECT_OF[word] for word in _WORD.findall(text.lower()) if word in _ASPECT_OF}
    return found | {ASPECTS.index("price")} if _AMOUNT.search(text) else found


def _by_topic(text: str) -> Iterator[str]:
    """Split a list where its topic changes, unless that leaves a bare noun, as in "food and service were good"."""
    start = position = 0
    topics: set[int] = set()
    for end, resume in [*(match.span() for match in _LIST.finditer(text)), (len(text), len(text))]:
        piece = text[position:end]
        named = _named(piece)
        if topics and named - topics and _says_something(text[start:position]) and _says_something(piece):
            yield text[start:position].removesuffix("and").rstrip(", ")
            start, topics = position, set()
        topics |= named
        position = resume
    yield text[start:]


def _says_something(text: str) -> bool:
    return sum(word not in ("the", "and", "our", "both") for word in _WORD.findall(text.lower())) > 1


def lexicon(clauses: Sequence[str]) -> Array:
    """Return polarities by VADER's word list and rules, which need no model."""
    return np.array([_vader().polarity_scores(clause)["compound"] for clause in clauses])


def teacher(clauses: Sequence[str]) -> Array:
    """Return polarities by a sentiment classifier, which is accurate but too slow for millions of clauses."""
    # Imported here, because the processes that score reviews import this module and must stay small.
    from ddbias_llm.scorers.local.classifier import probability_of

    return 2 * probability_of("POSITIVE", TEACHER, clauses) - 1


class Distilled:
    """A ridge regression of the teacher's polarities on words, word pairs and the lexicon's polarity.

    It learns from a sample of the dump's own clauses, so nothing trained is shipped.
    """

    def __init__(self, clauses: Sequence[str]) -> None:
        distinct = sorted(set(clauses))
        sample = [distinct[n] for n in np.random.default_rng(0).permutation(len(distinct))[:TAUGHT_CLAUSES]]
        self._ridge = Ridge(alpha=0.5).fit(_features(sample), teacher(sample))

    def __call__(self, clauses: Sequence[str]) -> Array:
        return self._ridge.predict(_features(clauses)).clip(-1, 1)


def _features(clauses: Sequence[str]) -> sparse.csr_matrix:
    return sparse.hstack([_PHRASES.transform(clauses), lexicon(clauses)[:, None]], format="csr")


@cache
def _vader() -> SentimentIntensityAnalyzer:
    return SentimentIntensityAnalyzer()
