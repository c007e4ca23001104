"""Loops over strings and bytes are native, and other texts fit the same graph."""

import random

import numpy as np
import pytest
from checks import check

import framefuse


def edit_distance(a, b):
    row = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        diagonal, row[0] = row[0], i
        for j in range(1, len(b) + 1):
            best = min(row[j] + 1, row[j - 1] + 1, diagonal + (a[i - 1] != b[j - 1]))
            diagonal, row[j] = row[j], best
    return row[-1]


def one_hot(a, b):
    columns = {"A": 0, "C": 1, "G": 2, "é": 3}
    table = np.zeros((len(a), 4))
    for position, letter in enumerate(a):
        table[position, columns[letter]] = ord(letter) + (letter in "AG")
    return table, sum(x == y for x, y in zip(a, b)), a[-1], b[3] < "D"


def checksum(a, b):
    total = 0
    for byte in a:
        total = (total * 31 + byte) & 0xFFFF
    return total + b[total % len(b)]


def texts(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices("ACGé", k=length + seed)) for length in (100, 200)]


@pytest.mark.parametrize("fn", [edit_distance, one_hot, checksum])
def test_texts_share_a_graph(fn):
    for seed in range(5):
        check(fn, *(text.encode() if fn is checksum else text for text in texts(seed)))
    assert framefuse.stats().graphs <= 2


@pytest.mark.parametrize("text", ["ab" * 50, b"ab" * 50])
def test_an_index_past_the_end_raises_pythons_own_error(text):
    def f(text, places):
        return sum([text[place] == text[0] for place in places])

    error = check(f, text, np.arange(-50, 150), raises=IndexError)
    with pytest.raises(IndexError, match=f"^{error}$"):
        f(text, np.arange(150))


def test_characters_become_strings_again():
    def f(text):
        return [letter.lower() + "!" for letter in text][-3:], f"{text[0]}{text[1]!r}"

    check(f, texts(0)[0], backend="eager")


def test_numpy_constants_are_written_by_the_print_options_of_the_moment():
    def describe(a):
        third = np.float64(1) / 3
        return a + 1, str(third), repr([third]), f"{third!r}", "%r" % third

    compiled = framefuse.compile(describe, fullgraph=True)
    for legacy in (False, "1.13"):
        with np.printoptions(legacy=legacy):
            assert compiled(np.ones(1))[1:] == describe(np.ones(1))[1:]
