"""docs/stream.md in slow, plain Python. It shares no code with the kernels."""

import hashlib
import itertools
import math
import struct

WORD = 2**32


def philox(key, counter):
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        high0, low0 = divmod(c0 * 0xD2511F53, WORD)
        high2, low2 = divmod(c2 * 0xCD9E8D57, WORD)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
    return c0, c1, c2, c3


def word(seed, row, n, position):
    seed %= 2**64
    counter = (position // 4, n % WORD, row % WORD, row // WORD)
    return philox((seed % WORD, seed // WORD), counter)[position % 4]


def fisher_yates(seed, row, n, rejections=None):
    entries = list(range(n))
    per_word = 24 // max((n - 1).bit_length(), 1)
    for position, first in enumerate(range(0, n, per_word)):
        steps = range(first, min(first + per_word, n))
        outcomes = math.prod(n - step for step in steps)
        for attempt in itertools.count():
            outcome, rest = divmod(word(seed, row, n, position + 1024 * attempt) * outcomes, WORD)
            if rest >= WORD % outcomes:
                break
            if rejections is not None:
                rejections.append(position)
        for step in steps:
            outcomes //= n - step
            draw, outcome = divmod(outcome, outcomes)
            entries[step], entries[step + draw] = entries[step + draw], entries[step]
    return entries


def bijection(seed, row, n, count):
    low_range = 2 ** ((n - 1).bit_length() // 2)
    high_range = -(-n // low_range)
    keys = [word(seed, row, n, position) for position in range(10)]

    def offset(digit, key, limit):
        mixed = (digit ^ key) * 0x9E3779B1 % WORD
        return (mixed ^ (mixed >> 15)) * 0x85EBCA6B % WORD * limit // WORD

    def entry(index):
        while True:
            high, low = divmod(index, low_range)
            for first, second in zip(keys[::2], keys[1::2], strict=True):
                low = (low + offset(high, first, low_range)) % low_range
                high = (high + offset(low, second, high_range)) % high_range
            index = high * low_range + low
            if index < n:
                return index

    return [entry(index) for index in range(count)]


def permutation(seed, row, n, k=None):
    k = n if k is None else k
    return fisher_yates(seed, row, n)[:k] if n <= 1024 else bijection(seed, row, n, k)


def named_seed(seed, name):
    digest = 0xCBF29CE484222325
    for byte in name.encode():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    first = 4 * (WORD - 1)
    return word(seed, digest, 0, first) + WORD * word(seed, digest, 0, first + 1)


def summary(entries):
    """A row, as known_answers.json records it."""
    digest = hashlib.sha256(struct.pack(f"<{len(entries)}q", *entries)).hexdigest()
    return {"head": entries[:8], "sha256": digest[:16]}
