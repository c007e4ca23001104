"""Two ordinary NumPy functions, timed as they are and under `framefuse.compile`."""

import timeit

import numpy as np

import framefuse


def layer_norm_gelu(x, gain, shift):
    """A chain of array operations, which becomes one pass over memory."""
    h = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    h = gain * h + shift
    return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))


def envelope(signal, attack, release):
    """A loop that branches on its data, which becomes a native loop."""
    out = np.empty_like(signal)
    level = 0.0
    for i, sample in enumerate(signal):
        size = abs(sample)
        level += (attack if size > level else release) * (size - level)
        out[i] = level
    return out


def best_time(fn, args):
    return min(timeit.repeat(lambda: fn(*args), number=1, repeat=5))


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4096, 1024), dtype=np.float32)
    gain, shift = rng.standard_normal((2, 1024), dtype=np.float32)
    programs = {
        layer_norm_gelu: (x, gain, shift),
        envelope: (rng.standard_normal(200_000), 0.2, 0.01),
    }
    for fn, args in programs.items():
        compiled = framefuse.compile(fn, fullgraph=True)
        np.testing.assert_allclose(compiled(*args), fn(*args), rtol=1e-4, atol=1e-4)
        plain, fast = best_time(fn, args), best_time(compiled, args)
        print(
            f"{fn.__name__:<16} NumPy {plain * 1e3:6.1f} ms   framefuse {fast * 1e3:6.2f} ms"
            f"   {plain / fast:5.1f}x   results agree"
        )


if __name__ == "__main__":
    main()
