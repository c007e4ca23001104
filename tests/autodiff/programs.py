"""Programs as people write them. Each is registered with arguments to be differentiated by."""

import math
from collections import namedtuple

import numpy as np

PROGRAMS = {}
_rng = np.random.default_rng(7)


def normal(*shape):
    return _rng.normal(size=shape)


def program(*args):
    def register(fn):
        PROGRAMS[fn.__name__] = fn, args
        return fn

    return register


# Loops over whole arrays


@program(normal(12, 9), 0.1)
def heat(start, rate):
    u = start.copy()
    for _ in range(40):
        u[1:-1, 1:-1] += rate * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        u[0] = u[1]
        u[:, -1] = 0.0
    return (u**2).sum()


@program(normal(30), 0.3 + 0.05 * normal(30))
def wave_over_three_buffers(start, speed):
    old, now, new = start.copy(), start.copy(), np.zeros_like(start)
    seen = 0.0
    for step in range(50):
        bend = now[2:] - 2 * now[1:-1] + now[:-2]
        new[1:-1] = 2 * now[1:-1] - old[1:-1] + speed[1:-1] ** 2 * bend
        new[4] += math.sin(0.3 * step)
        old, now, new = now, new, old
        seen += now[20] ** 2
    return seen + now.sum()


@program(0.3 * normal(24), 0.05)
def burgers_on_a_ring(u, viscosity):
    for _ in range(30):
        left, right = np.roll(u, 1), np.roll(u, -1)
        slope = np.where(u > 0, u - left, right - u)
        u = u - 0.2 * u * slope + viscosity * (left - 2 * u + right)
    return np.mean(u**2)


@program(normal(3), (10.0, 28.0, 8 / 3))
def lorenz_by_runge_kutta(state, constants):
    sigma, rho, beta = constants

    def rates(y):
        return np.array(
            [sigma * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - beta * y[2]]
        )

    path = np.zeros((31, 3))
    path[0], h = state, 0.01
    for n in range(30):
        y = path[n]
        k1 = rates(y)
        k2 = rates(y + h / 2 * k1)
        k3 = rates(y + h / 2 * k2)
        k4 = rates(y + h * k3)
        path[n + 1] = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return np.mean(path**2)


@program(normal(5, 2), normal(5, 2), 1 + 0.1 * normal(5))
def gravity(positions, velocities, masses):
    x, v = positions.copy(), velocities.copy()
    for _ in range(20):
        apart = x[None] - x[:, None]
        distance = np.sqrt((apart**2).sum(-1) + 0.5)
        np.fill_diagonal(distance, np.inf)
        v += 0.02 * (masses[None, :, None] * apart / distance[..., None] ** 3).sum(1)
        x += 0.02 * v
    return np.linalg.norm(x - x.mean(0), axis=1).max()


@program(normal(16), 0.4)
def schroedinger_by_split_steps(potential, width):
    x, k = np.linspace(-2, 2, 16), np.fft.fftfreq(16) * 6
    psi = np.exp(-(x**2) / width + 1j * x)
    for _ in range(20):
        psi = np.fft.ifft(np.exp(-0.05j * k**2) * np.fft.fft(np.exp(-0.1j * potential) * psi))
    return np.sum(x * np.abs(psi) ** 2)


@program(0.5 * normal(2, 2), 0.3, normal(25))
def kalman_likelihood(transition, noise, readings):
    mean, spread, sensor, total = np.zeros(2), np.eye(2), np.array([[1.0, 0.5]]), 0
    for reading in readings:
        mean, spread = transition @ mean, transition @ spread @ transition.T + noise * np.eye(2)
        variance = sensor @ spread @ sensor.T + 0.5
        surprise = reading - sensor @ mean
        gain = spread @ sensor.T @ np.linalg.inv(variance)
        mean, spread = mean + gain @ surprise, (np.eye(2) - gain @ sensor) @ spread
        total += np.log(np.linalg.det(variance)) + surprise @ np.linalg.solve(variance, surprise)
    return total


@program(normal(6, 6), normal(6))
def conjugate_gradients(root, b):
    a, x = root @ root.T + 6 * np.eye(6), np.zeros(6)
    r, p = b.copy(), b.copy()
    size = r @ r
    while size > 1e-3:
        step = size / (p @ (a @ p))
        x += step * p
        r -= step * (a @ p)
        size, before = r @ r, size
        p = r + size / before * p
    return x.sum()


@program(normal(5, 4))
def sinkhorn_until_it_settles(cost):
    kernel, u = np.exp(-cost), np.ones(5)
    for _ in range(1000):
        v = 0.25 / (kernel.T @ u)
        u, before = 0.2 / (kernel @ v), u
        if np.abs(u - before).max() < 1e-3:
            break
    return np.sum(u[:, None] * kernel * v * cost)


@program(normal(30), 0.55)
def binomial_tree(noise, up):
    values = np.maximum(noise + np.linspace(-1, 3, 30), 0)
    for _ in range(29):
        values = 0.99 * (up * values[1:] + (1 - up) * values[:-1]) + 0.01 * np.sin(values[1:])
    return values[0]


@program(0.3, 0.05)
def monte_carlo(volatility, rate):
    rng, price = np.random.default_rng(1), np.ones(20)
    alive = np.ones(20, bool)
    for _ in range(25):
        price[alive] *= np.exp(rate / 25 + volatility / 5 * rng.standard_normal(20)[alive])
        alive &= price < 1.2
    return np.maximum(price - 1, 0).mean()


@program(normal(4), normal(4, 4))
def power_iteration(v, matrix):
    for _ in range(30):
        v = np.tanh(0.3 * matrix @ v + 1)
    v /= np.linalg.norm(v)  # by now it is not the argument
    return v[0]


# Networks and losses

INPUTS, LABELS, TOKENS = normal(8, 5), _rng.integers(0, 3, 8), _rng.integers(0, 3, 20)


def log_softmax(z):
    z = z - z.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


@program([(normal(5, 6), normal(6)), (normal(6, 3), normal(3))])
def perceptron(layers):
    h = INPUTS
    for weights, bias in layers[:-1]:
        h = np.maximum(h @ weights + bias, 0)
    scores = log_softmax(h @ layers[-1][0] + layers[-1][1])
    return -scores[np.arange(8), LABELS].mean() + 0.01 * sum((w**2).sum() for w, _ in layers)


@program({"embed": normal(3, 4), "gates": 0.4 * normal(8, 16), "out": normal(4, 3)})
def lstm(p):
    h, c, losses = np.zeros(4), np.zeros(4), []
    for t in range(len(TOKENS) - 1):
        i, f, o, g = np.split(np.concatenate([p["embed"][TOKENS[t]], h]) @ p["gates"], 4)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
        losses.append(-log_softmax(h @ p["out"])[TOKENS[t + 1]])
    return np.mean(losses)


@program(normal(2, 5, 8), 0.4 * normal(8, 24))
def attention(x, weights):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    q, k, v = (x @ weights).reshape(2, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    scores = np.where(np.tri(5, dtype=bool), q @ k.swapaxes(-1, -2) / 2, -np.inf)
    return np.tanh(np.exp(log_softmax(scores)) @ v).sum()


@program(normal(2, 8, 8), normal(3, 2, 3, 3))
def convolution_and_pooling(image, filters):
    out = np.zeros((3, 6, 6))
    for i in range(6):
        for j in range(6):
            out[:, i, j] = (image[:, i : i + 3, j : j + 3] * filters).sum((1, 2, 3))
    return out.reshape(3, 3, 2, 3, 2).max((2, 4)).std()


@program(normal(3))
def gaussian_process(logs):
    scale, length, noise = np.exp(logs)
    kernel = scale * np.exp(-((INPUTS[:, None] - INPUTS) ** 2).sum(-1) / length)
    kernel[np.diag_indices(8)] += noise
    factor = np.linalg.cholesky(kernel)
    return (np.linalg.solve(factor, LABELS) ** 2).sum() / 2 + np.log(np.diag(factor)).sum()


@program(normal(6, 2))
def stress_with_zero_distances(points):
    return ((np.sqrt(((points[:, None] - points) ** 2).sum(-1) + np.eye(6)) - 1) ** 2).sum()


# Loops over elements


@program(normal(20))
def recurrence_in_place(x):
    a = x.copy()
    for i in range(2, len(a)):
        a[i] = np.sin(a[i - 1]) * a[i - 2] + 0.5 * a[i]
    return a @ a


@program(normal(18, 18))
def cholesky_by_hand(root):
    a, factor = root @ root.T + 18 * np.eye(18), np.zeros((18, 18))
    for i in range(18):
        for j in range(i + 1):
            rest = a[i, j] - factor[i, :j] @ factor[j, :j]
            factor[i, j] = math.sqrt(rest) if i == j else rest / factor[j, j]
    return np.log(factor.diagonal()).sum() + factor.sum()


@program(normal(18, 19))
def elimination_with_pivots(augmented):
    a = augmented.copy()
    for k in range(18):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k:] -= np.outer(a[k + 1 :, k] / a[k, k], a[k, k:])
    return np.tanh(a).sum()


@program(normal(18), normal(19))
def time_warping(a, b):
    cost = np.full((19, 20), np.inf)
    cost[0, 0] = 0
    for i in range(1, 19):
        for j in range(1, 20):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + best
    return cost[-1, -1]


@program(2 * normal(18, 2))
def particles_with_a_cutoff(start):
    x = start.copy()
    for _ in range(17):
        force = np.zeros_like(x)
        for i in range(len(x)):
            for j in range(i):
                apart = x[i] - x[j]
                square = apart @ apart
                if square > 2:
                    continue
                force[i] += apart * (2 - square) ** 2
                force[j] -= apart * (2 - square) ** 2
        x += 0.01 * force
    return (x**2).sum()


@program(normal(20), 0.2)
def smoothing_over_swapped_buffers(start, rate):
    u, v = start.copy(), np.zeros(20)
    for _ in range(18):
        for i in range(1, 19):
            v[i] = u[i] + rate * (u[i - 1] - u[i]) * np.cos(u[i + 1])
        u, v = v, u
    return u @ v


STARTS, COLUMNS = np.cumsum([0, *_rng.integers(0, 4, 20)]), _rng.integers(0, 20, 60)


@program(normal(60), normal(20))
def sparse_rows(data, x):
    total = 0.0
    for row in range(20):
        begin, end = STARTS[row], STARTS[row + 1]
        total += np.tanh(np.sum(np.exp(data[begin:end]) * x[COLUMNS[begin:end]]))
        for k in range(begin, end):
            total = 0.9 * total + np.sin(total) * data[k]
    return total


# Branches, and ways out


@program(1.0, 0.3, 0.8)
def bouncing_ball(height, speed, bounce):
    for _ in range(200):
        speed -= 0.0981
        height += 0.01 * speed
        if height < 0:
            height, speed = -height, -bounce * speed
    return height + speed


@program(0.6, 1.1)
def kepler_by_newton(oblong, mean):
    angle = mean
    while True:
        step = (angle - oblong * math.sin(angle) - mean) / (1 - oblong * math.cos(angle))
        angle -= step
        if abs(step) < 1e-12:
            return angle


@program(normal(2), 1.5)
def adaptive_steps(y, stiffness):
    t, h = 0.0, 0.5
    while t < 2:
        slope = np.array([y[1], -stiffness * np.sin(y[0])])
        if h * np.abs(slope).max() > 0.1:
            h /= 2
            continue
        y, t, h = y + h * slope, t + h, h * 1.3
    return y[0] * t


@program(normal(20, 20))
def first_large_element(a):
    total = 1.0
    for i in range(20):
        for j in range(20):
            if a[i, j] > 2.3 and i > 1:
                return total * a[i, j]
            if a[i, j] < -1:
                break
            total = np.sin(total) + a[i, j]
        else:
            total *= 2
    return total


@program(normal(30))
def hinges_from_an_int(x):
    total = 0
    for value in x:
        total += max(0, 1 - value) if value > -1 else value**2
    return total


@program(normal(7), normal(7))
def branches_on_arrays(x, y):
    z = x * y
    if z.sum() > 100:
        return 0
    if z.max() > 0:
        z[1:] *= z[:-1]
        w = np.exp(z[z > -0.1])
    else:
        w = y[2:]
    if w.min() < -100:
        raise ValueError("too small")
    return (w**2).sum() * z[3]


@program(normal(4), 0.9)
def best_so_far(x, decay):
    best, lowest = x, np.inf
    for step in range(25):
        x = decay * np.cos(x + step)
        if x.sum() < lowest:
            best, lowest = x, x.sum()
    return best @ best + lowest


# Python's containers


@program(normal(2), 0.7)
def trajectory_in_a_list(state, damping):
    states = [state]
    for _ in range(80):
        x, v = states[-1]
        states.append(np.array([x + 0.1 * v, v - 0.1 * (np.sin(x) + damping * v)]))
    return np.sum(np.array(states)[::3] ** 2) + states[5][0]


@program(0.4, 0.1)
def epidemic_in_tuples(infection, recovery):
    well, ill, days = 0.99, 0.01, []
    for _ in range(100):
        well, ill = well - infection * well * ill, ill + (infection * well - recovery) * ill
        days.append((well, ill))
    return np.array(days)[:, 1].max() + sum(a * b for a, b in days)


@program(normal(70))
def lists_as_arrays(x):
    values, smooth = x.tolist(), [0.0] * 300
    for k in range(1, 300):
        smooth[k] = 0.8 * smooth[k - 1] + math.sin(values[k % 70])
    return sum(smooth) + max(smooth)


@program(normal(2), normal(2))
def pairs_of_arrays_in_a_list(x, v):
    states = []
    for _ in range(70):
        x, v = x + 0.1 * v, v - 0.1 * x
        states.append((x, v))
    return np.array(states).std()


Spring = namedtuple("Spring", "stiffness length")


class Body:
    def __init__(self, x):
        self.x, self.v = x, np.zeros_like(x)

    def pull(self, spring, h):
        length = np.linalg.norm(self.x)
        self.v -= h * spring.stiffness * (length - spring.length) * self.x / length
        self.x = self.x + h * self.v


@program(normal(3), 2.0)
def objects(x, stiffness):
    body = Body(x)
    with np.errstate(divide="ignore"):
        for _ in range(30):
            body.pull(Spring(stiffness, 0.5), 0.05)
    return body.x[0]
