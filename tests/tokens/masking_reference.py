"""The masking of docs/stream.md in slow, plain Python. It shares no code with the kernels."""

from permutations.stream_reference import WORD, philox


def block(seed, purpose, number):
    seed %= 2**64
    return philox((seed % WORD, seed // WORD), (purpose, 0, number % WORD, number // WORD))


def mask(ids, seed, mask_id, vocab_size, probability):
    """The inputs and labels of a flat list of ids."""
    threshold = int(probability * WORD)
    inputs, labels = list(ids), [-100] * len(ids)
    for i, token in enumerate(ids):
        x = block(seed, WORD - 2, i // 256 * 64 + i % 64)[i % 256 // 64]
        if x >= threshold:
            continue
        labels[i] = token
        if 10 * x < 8 * threshold:
            inputs[i] = mask_id
        elif 10 * x < 9 * threshold:
            low, high, *_ = block(seed, WORD - 3, i)
            inputs[i] = (high * WORD + low) * vocab_size // 2**64
    return inputs, labels
