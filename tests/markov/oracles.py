"""Chains in plain Python and exact arithmetic."""

import collections
import math
from fractions import Fraction

import numpy as np


class Counted:
    """A chain fitted with dictionaries."""

    def __init__(self, sequences, size, order, pseudocount, start="pooled"):
        self.size, self.order, self.pseudocount = size, order, pseudocount
        self.counts = collections.defaultdict(collections.Counter)
        for sequence in sequences:
            for t, symbol in enumerate(sequence):
                longest = min(t, order)
                for length in range(longest + 1) if start == "pooled" else [longest]:
                    self.counts[tuple(sequence[t - length : t])][symbol] += 1

    def prob(self, history, symbol):
        counts = self.counts.get(tuple(history[max(len(history) - self.order, 0) :]))
        if counts is None:
            return 1 / self.size
        return (counts[symbol] + self.pseudocount) / (counts.total() + self.size * self.pseudocount)

    def next_probs(self, history):
        return np.array([self.prob(history, symbol) for symbol in range(self.size)])

    def log_prob(self, sequence):
        probs = [self.prob(sequence[:t], symbol) for t, symbol in enumerate(sequence)]
        return math.fsum(map(math.log, probs)) if all(probs) else -math.inf

    def penalty(self):
        if not self.pseudocount:
            return 0
        return -self.pseudocount * sum(np.log(self.size * self.next_probs(context)).sum() for context in self.counts)


def unpad(batch, lengths):
    return [row[:length].tolist() for row, length in zip(batch, lengths, strict=True)]


def long_run(start, matrix):
    """The limit of `(1 - d) start (I - d P)^-1` as `d` tends to one, with the diagonal of `P` filling each row."""
    size, leak = len(start), Fraction(1, 10**200)
    rates = [[Fraction(float(p)) * (i != j) for j, p in enumerate(row)] for i, row in enumerate(matrix)]
    rows = [
        [leak + sum(rates[j]) if i == j else -rates[i][j] for i in range(size)] + [leak * Fraction(float(start[j]))]
        for j in range(size)
    ]
    for k in range(size):
        rows[k] = [x / rows[k][k] for x in rows[k]]
        rows = [
            row if i == k else [x - row[k] * p for x, p in zip(row, rows[k], strict=True)] for i, row in enumerate(rows)
        ]
    return np.array([float(row[-1]) for row in rows])


def iterated(transitions, steps=500):
    """The stationary law of the contexts of a chain that mixes quickly."""
    law = np.ones(transitions.shape[:-1])
    for _ in range(steps):
        law = (law[..., None] * transitions).sum(0)
    return law / law.sum()
