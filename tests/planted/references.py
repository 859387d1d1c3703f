"""What the ops compute, for the faults that give a wrong answer consistently. Each has its op's name."""

import numpy as np


def attention(q, keys, values, tables, lengths, *, scale):
    y = np.zeros_like(q)
    block, kv_heads, d = keys.shape[1:]
    for s, length in enumerate(lengths):
        if length:
            used = tables[s, : -(-length // block)]
            k, v = (cache[used].reshape(-1, kv_heads, d)[:length] for cache in (keys, values))
            scores = np.einsum("kgd,tkd->kgt", q[s].reshape(kv_heads, -1, d), k) * scale
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            y[s] = np.einsum("kgt,tkd->kgd", weights / weights.sum(-1, keepdims=True), v).reshape(-1, d)
    return y


def matmul(a, b):
    return a @ b


def rotary(q, positions, table):
    half = table.shape[1] // 2
    turned = (q[..., :half] + 1j * q[..., half : 2 * half]) * (table[:, :half] + 1j * table[:, half:])[positions, None]
    q[..., : 2 * half] = np.concatenate([turned.real, turned.imag], -1)


def dot(a, b):
    return a.astype(np.int64) @ b.astype(np.int64)
