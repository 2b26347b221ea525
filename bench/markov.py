"""The jobs for n-gram chains, beside `nltk.lm`."""

import importlib.util
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from bench.harness import Contender, Job
from jaxinfer import markov

PSEUDOCOUNT = 0.5
# A fit is read through the probabilities of this many held-out tokens.
PROBES = 500


def _text(rng: np.random.Generator, num_symbols: int, length: int) -> np.ndarray:
    """Words with Zipf's frequencies, half of them in stock phrases, so that long n-grams recur."""
    weights = rng.permutation(1 / np.arange(1, num_symbols + 1))
    phrases = rng.choice(num_symbols, (length // 8 + 1, 8), p=weights / weights.sum())
    stock = np.minimum(rng.zipf(1.2, len(phrases)), len(phrases)) - 1
    return np.where(rng.random((len(phrases), 1)) < 0.5, phrases, phrases[stock]).ravel()[:length].astype(np.int32)


def _ours(task: str, num_symbols: int, order: int, train: np.ndarray, test: np.ndarray) -> Contender:
    def fit() -> Any:
        return markov.fit(train, num_symbols, order=order, pseudocount=PSEUDOCOUNT)

    def read(result: Any) -> dict[str, Any]:
        windows = np.lib.stride_tricks.sliding_window_view(test.ravel(), order + 1)[:PROBES]
        probs = np.asarray(markov.next_probs(result.params, windows[:, :-1]))
        return {"log_probs": np.log(probs[np.arange(len(windows)), windows[:, -1]])}

    if task == "fit":
        return Contender(fit, read)
    params = fit().params
    return Contender(lambda: {"log_prob": markov.log_prob(params, test)})


def _nltk(task: str, num_symbols: int, order: int, train: np.ndarray, test: np.ndarray) -> Contender:
    """nltk at its fastest: the words and the vocabulary are ready, and a timed fit counts only the longest n-grams."""
    from nltk.lm import Lidstone, Vocabulary
    from nltk.util import everygrams, ngrams

    names = np.array([f"w{i}" for i in range(num_symbols)], object)
    vocabulary = Vocabulary(names[1:], unk_label=names[0])  # nltk counts its label for unknown words as a word
    train_words, test_words = (names[np.atleast_2d(x)].tolist() for x in (train, test))

    def fit(grams: Any) -> Any:
        model = Lidstone(PSEUDOCOUNT, order + 1, vocabulary=vocabulary)
        model.fit(map(grams, train_words))
        return model

    def read(model: Any) -> dict[str, Any]:
        windows = ngrams(names[test.ravel()[: PROBES + order]], order + 1)
        return {"log_probs": np.log([model.score(gram[-1], gram[:-1]) for gram in windows])}

    if task == "fit":
        return Contender(lambda: fit(lambda words: ngrams(words, order + 1)), read)
    model = fit(lambda words: everygrams(words, max_len=order + 1))

    def log_prob(words: list[str]) -> float:
        return sum(math.log(model.score(w, tuple(words[max(t - order, 0) : t]))) for t, w in enumerate(words))

    return Contender(lambda: {"log_prob": np.array([log_prob(words) for words in test_words])})


def jobs(seed: int, peers: str) -> Iterator[Job]:
    """The jobs. Every call is a plain one on NumPy arrays, with its checks."""

    def job(task: str, num_symbols: int, order: int, length: int, batch: int | None, compared: bool) -> Job:
        def build() -> tuple[Contender, dict[str, Contender]]:
            shape = (length,) if batch is None else (batch, length)
            text = _text(np.random.default_rng(seed), num_symbols, 2 * math.prod(shape))
            problem = (task, num_symbols, order, *text.reshape(2, *shape))
            with_peer = compared and re.search(peers, "nltk") and importlib.util.find_spec("nltk")
            return _ours(*problem), {"nltk": _nltk(*problem)} if with_peer else {}

        labels = [f"markov {task}", f"V={num_symbols:,}", f"order {order}", f"T={length:,}"]
        return Job(", ".join(labels + ([f"{batch:,} sequences"] if batch else [])), 50 if compared else None, build)

    for task in ("fit", "scoring"):
        yield job(task, 27, 2, 20_000, None, True)
        yield job(task, 27, 2, 300_000, None, True)
        yield job(task, 1_000, 1, 300_000, None, True)
        yield job(task, 5_000, 2, 20_000, None, True)
        yield job(task, 50_000, 2, 300_000, None, True)
        yield job(task, 50_000, 2, 25, 12_000, True)
        yield job(task, 50_000, 4, 200_000, None, True)
        yield job(task, 27, 2, 10_000_000, None, False)
        yield job(task, 50_000, 2, 10_000_000, None, False)
