"""Layers as people write them, by habit. Each maps (rows, WIDTH) to (rows, WIDTH)."""

import functools
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

WIDTH, MAX_ROWS, MAX_DRAWS = 8, 16, 18


def linear(n_inputs=WIDTH, n_outputs=WIDTH, **options):
    return nn.Linear(n_inputs, n_outputs, **options)


def layer(forward, train=None, **makers):
    """A module class with this `forward`, and an attribute from each of `makers`.

    A maker is called without arguments. A tensor becomes a buffer, unless it is a Parameter.
    """

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            for name, make in makers.items():
                value = make()
                if type(value) is torch.Tensor:
                    self.register_buffer(name, value)
                else:
                    setattr(self, name, value)

        def forward(self, h):
            return forward(self, h)

        def train(self, mode=True):
            super().train(mode)
            train(self, mode)
            return self

    if train is None:
        del Layer.train
    return Layer


def function(f):
    return layer(lambda self, h: f(h))


def counter():
    return torch.zeros((), dtype=torch.int64)


def vector():
    return nn.Parameter(torch.randn(WIDTH))


def gated(self, h):
    value, gate = self.wide(h).chunk(2, dim=1)
    return value * gate.sigmoid()


def attention(self, h):
    steps = h.view(-1, 2, 4)
    return (self.query(steps) @ steps.transpose(1, 2)).softmax(-1).bmm(steps).flatten(1)


def pictures():
    convolve = nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 4)), *convolve, nn.Flatten())


PLAIN = {
    "linear": linear,
    "linear without a bias": functools.partial(linear, bias=False),
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "prelu": nn.PReLU,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "group norm": lambda: nn.GroupNorm(2, WIDTH),
    "skip": layer(lambda self, h: h + self.inner(h).relu(), inner=linear),
    "gate": layer(gated, wide=lambda: linear(WIDTH, 2 * WIDTH)),
    "concatenation": layer(
        lambda self, h: self.join(torch.cat([h, h.sin()], 1)), join=lambda: linear(2 * WIDTH)
    ),
    "einsum": layer(lambda self, h: torch.einsum("ri,i->ri", h, self.w), w=vector),
    "attention": layer(attention, query=lambda: linear(4, 4)),
    "1-D convolution": layer(
        lambda self, h: self.conv(h.view(-1, 2, 4)).flatten(1),
        conv=lambda: nn.Conv1d(2, 2, 3, padding=1),
    ),
    "2-D convolution": pictures,
    "embedding": layer(
        lambda self, h: h + self.table((h > 0.1).sum(1)),
        table=lambda: nn.Embedding(WIDTH + 1, WIDTH, padding_idx=4),
    ),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
}


def recurrent(cls, width=4, pick=lambda output, state: output, **options):
    """A recurrent layer over two steps of four features, and a linear layer after it."""

    def forward(self, h):
        steps = h.view(-1, 2, 4)
        output, state = self.rnn(steps if self.rnn.batch_first else steps.transpose(0, 1))
        output = pick(output if self.rnn.batch_first else output.transpose(0, 1), state).flatten(1)
        return h + self.out(F.pad(output, (0, 32 - output.shape[1])))

    return layer(forward, rnn=lambda: cls(4, width, **options), out=lambda: linear(32))


def all_states(output, state):
    return torch.cat(state if isinstance(state, tuple) else [state]).transpose(0, 1)


def learned_start(self, h):
    start = self.start.view(2, 1, 1, 4).expand(2, 1, len(h), 4).contiguous()
    return self.rnn(h.view(-1, 2, 4), (start[0], start[1]))[0].flatten(1)


def padding(steps):
    """Masks the last of four positions in some rows."""
    return (steps[:, :, 0] > 0) & (torch.arange(4, device=steps.device) == 3)


def causal(steps):
    return nn.Transformer.generate_square_subsequent_mask(4, steps.device, steps.dtype)


def sequence(run, **makers):
    """A layer over four positions of two features."""
    return layer(lambda self, h: h + run(self, h.view(-1, 4, 2)).flatten(1), **makers)


def multi_head(arguments=lambda steps: {}, heads=2, **options):
    def run(self, steps):
        output, weights = self.attention(steps, steps, steps.tanh(), **arguments(steps))
        return output if weights is None else output * weights.flatten(1)[:, :1, None]

    return sequence(
        run, attention=lambda: nn.MultiheadAttention(2, heads, batch_first=True, **options)
    )


def encoder(arguments=lambda steps: {}, dropout=0.0, nested=False, **options):
    def make():
        block = nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True, **options)
        return nn.TransformerEncoder(block, 2, enable_nested_tensor=nested)

    def run(self, steps):
        return self.encoder(self.embed(steps), **arguments(steps))[..., :2]

    return sequence(run, embed=lambda: linear(2, 4), encoder=make)


def dot_product(arguments):
    def run(self, steps):
        query, key = self.inner(steps)[:, None].chunk(2, -1)
        return F.scaled_dot_product_attention(query, key, steps[:, None], **arguments(self, steps))

    return sequence(run, inner=lambda: linear(2, 4), fixed=lambda: [torch.ones(4, 4).tril().bool()])


SEQUENCES = {
    "RNN": recurrent(nn.RNN, batch_first=True, num_layers=2),
    "RNN with ReLU": recurrent(nn.RNN, nonlinearity="relu", bidirectional=True, bias=False),
    "GRU": recurrent(nn.GRU, 3, lambda output, state: output[:, -1], batch_first=True),
    "GRU's states": recurrent(nn.GRU, 3, all_states, num_layers=2, bidirectional=True),
    "LSTM": recurrent(nn.LSTM, 5, batch_first=True, num_layers=2, bidirectional=True),
    "LSTM's states": recurrent(
        nn.LSTM, 3, all_states, num_layers=2, bidirectional=True, bias=False
    ),
    "LSTM with a learned start": layer(
        learned_start, rnn=lambda: nn.LSTM(4, 4, batch_first=True), start=vector
    ),
    "LSTM with a projection": recurrent(nn.LSTM, 5, proj_size=2),
    "GRU cell": layer(
        lambda self, h: self.cell(h, h.tanh()), cell=lambda: nn.GRUCell(WIDTH, WIDTH)
    ),
    "attention with weights": multi_head(lambda steps: {"key_padding_mask": padding(steps)}),
    "attention by head": multi_head(
        lambda steps: {
            "attn_mask": causal(steps).expand(2 * len(steps), 4, 4),
            "average_attn_weights": False,
        },
        bias=False,
    ),
    "causal attention": multi_head(
        lambda steps: {"attn_mask": causal(steps), "is_causal": True, "need_weights": False}, 1
    ),
    "attention with a bias key": multi_head(add_bias_kv=True),
    "encoder": encoder(norm_first=True, activation="gelu"),
    "encoder with padding": encoder(
        lambda steps: {"src_key_padding_mask": padding(steps)}, nested=True
    ),
    "encoder with a mask": encoder(lambda steps: {"mask": causal(steps)}),
    "causal dot product": dot_product(lambda self, steps: {"is_causal": True, "scale": 0.3}),
    "dot product with a fixed mask": dot_product(
        lambda self, steps: {"attn_mask": self.fixed[0].to(steps.device)}
    ),
    "dot product with padding": dot_product(
        lambda self, steps: {"attn_mask": ~padding(steps)[:, None, None]}
    ),
    "embedding bag": layer(
        lambda self, h: h + self.bag((h > 0).long()), bag=lambda: nn.EmbeddingBag(2, WIDTH)
    ),
}


def switch_dropout_off(self, mode):
    for each in self.modules():
        if isinstance(each, nn.Dropout):
            each.eval()


def inner(self, h):
    return self.inner(h)


TRAIN_OVERRIDES = {
    "batch norm stays in eval mode": layer(
        inner, lambda self, mode: self.inner.eval(), inner=lambda: nn.BatchNorm1d(WIDTH)
    ),
    "dropout stays off": layer(inner, switch_dropout_off, inner=nn.Dropout),
    "a child has the other mode": layer(
        inner,
        lambda self, mode: self.inner.train(not mode),
        inner=layer(lambda self, h: h * (0.5 if self.training else 1.5)),
    ),
    "train sets a buffer": layer(
        lambda self, h: h * self.scale,
        lambda self, mode: self.scale.fill_(1.0 if mode else 0.7),
        scale=lambda: torch.ones(()),
    ),
    "train keeps a layer frozen": layer(
        inner,
        lambda self, mode: self.inner.requires_grad_(False),
        inner=lambda: linear().requires_grad_(False),
    ),
    "train sets an attribute": layer(
        lambda self, h: h * self.scale,
        lambda self, mode: setattr(self, "scale", 1.0 if mode else 0.7),
        scale=lambda: 1.0,
    ),
}


def warm_up(self, h):
    if self.training:
        self.steps += 1
    return h * (self.steps / 4).clamp(0.3, 1)


def running_mean(self, h):
    if self.training:
        with torch.no_grad():
            self.mean.lerp_(h.mean(0), 0.3)
    return h - self.mean


def replaced_mean(self, h):
    if self.training:
        self.mean = 0.7 * self.mean + 0.3 * h.detach().mean(0)
    return h - self.mean


def running_peak(self, h):
    if self.training:
        self.peak.data.copy_(torch.maximum(self.peak, h.detach().abs().amax()))
    return h / self.peak.clone()


def count_rows(self, h):
    self.rows.add_(len(h) * self.training)
    return h


def count_in_python(self, h):
    self.steps += self.training
    return h * min(1, 0.3 + self.steps / 4)


BUFFERS = {
    "warm-up": layer(warm_up, steps=counter),
    "running mean": layer(running_mean, mean=lambda: torch.zeros(WIDTH)),
    "running peak": layer(running_peak, peak=lambda: torch.ones(())),
    "row counter": layer(count_rows, rows=counter),
    "fixed projection": layer(lambda self, h: h @ self.fixed, fixed=lambda: torch.eye(WIDTH) / 2),
    "batch norm without weights": lambda: nn.BatchNorm1d(WIDTH, affine=False, momentum=0.5),
    "instance norm": layer(
        lambda self, h: self.norm(h.view(-1, 2, 4)).flatten(1),
        norm=lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
    ),
    "replaced buffer": layer(replaced_mean, mean=lambda: torch.zeros(WIDTH)),
    "counter in Python": layer(count_in_python, steps=int),
}


class Closure(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(WIDTH), linear()
        self.block = make(self)

    def scaled(self, h, factor=1.0):
        return self.inner(self.norm(h)) * factor

    def forward(self, h):
        return self.block(h)


def closure(make):
    return functools.partial(Closure, make)


def over_a_list(self):
    layers = [self.norm, self.inner]
    return lambda h: functools.reduce(lambda x, each: each(x), layers, h)


CLOSURES = {
    "lambda over self": closure(lambda self: lambda h: self.norm(h).relu()),
    "default argument": closure(lambda self: lambda h, inner=self.inner: inner(h)),
    "bound method": closure(lambda self: self.scaled),
    "partial": closure(lambda self: functools.partial(self.scaled, factor=0.5)),
    "partial over weights": closure(
        lambda self: functools.partial(F.linear, weight=self.inner.weight)
    ),
    "closure over a list": closure(over_a_list),
}


class SharedWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), linear()
        self.second.weight = self.first.weight

    def forward(self, h):
        return self.second(self.first(h).tanh())


def without_gradient(self, h):
    with torch.no_grad():
        shift = self.inner(h)
    return h + shift


TIED_AND_FROZEN = {
    "layer used twice": layer(lambda self, h: self.inner(self.inner(h).tanh()), inner=linear),
    "transposed weight": layer(lambda self, h: self.inner(h) @ self.inner.weight, inner=linear),
    "shared weight": SharedWeight,
    "frozen layer": lambda: linear().requires_grad_(False),
    "frozen vector": layer(lambda self, h: h * self.w, w=lambda: vector().requires_grad_(False)),
    "unused layer": layer(lambda self, h: h.tanh(), inner=linear),
    "no_grad": layer(without_gradient, inner=linear),
    "detach": layer(lambda self, h: h + self.inner(h.detach()), inner=linear),
}


def in_place(change):
    def forward(self, h):
        out = self.inner(h)
        change(out, h)
        return out

    return layer(forward, inner=linear)


def clamp_weights(self, h):
    self.inner.weight.data.clamp_(-0.25, 0.25)
    return self.inner(h)


IN_PLACE = {
    "add_": in_place(lambda out, h: out.add_(h)),
    "relu_": in_place(lambda out, h: F.relu(out, inplace=True)),
    "slice assignment": in_place(lambda out, h: out.__setitem__((slice(None), slice(2)), h[:, 6:])),
    "row assignment": in_place(lambda out, h: out.__setitem__(0, 0.5)),
    "through a view": in_place(lambda out, h: out.view(-1, 2, 4)[:, 1].mul_(2)),
    "through a transpose": in_place(lambda out, h: out.t()[3].zero_()),
    "masked_fill_": in_place(lambda out, h: out.masked_fill_(h < -0.1, 0.1)),
    "clamped weights": layer(clamp_weights, inner=linear),
}

ACROSS_ROWS = {
    "centering": function(lambda h: h - 0.5 * h.mean(0)),
    "softmax over rows": function(lambda h: h + h.softmax(0)),
    "cumulative sum": function(lambda h: h.cumsum(0) / len(h)),
    "roll": function(lambda h: h + 0.3 * h.roll(1, 0)),
    "flip": function(lambda h: h + 0.3 * h.flip(0)),
    "first row": function(lambda h: h - 0.3 * h[:1]),
    "attention over rows": function(lambda h: h + (h @ h.T).softmax(1) @ h),
    "overall norm": function(lambda h: h / (1 + h.square().mean())),
    "rows as features": function(lambda h: h + 0.3 * h.reshape(WIDTH, -1).t()),
}


def checked(h):
    assert torch.isfinite(h).all()
    return h if h.isnan().any() else h.tanh()


def late_switch(self, h):
    self.steps += self.training
    return self.inner(h) if self.steps % 3 == 2 else h


RARE_BRANCHES = {
    "on a short batch": function(lambda h: h + h.flip(0) if len(h) < 10 else h),
    "weights for a short batch": layer(
        lambda self, h: self.inner(h) if len(h) < 10 else h, inner=linear
    ),
    "weights for validation": layer(
        lambda self, h: h if self.training else h + self.inner(h), inner=linear
    ),
    "torch.where": function(lambda h: torch.where(h.abs().max() > 1.2, h / 2, h)),
    "an assertion": function(checked),
    "on a counter": layer(late_switch, steps=counter, inner=linear),
    "on the values": function(lambda h: h / 2 if h.abs().max() > 1.2 else h),
}


def drawn(*options):
    return lambda: options[torch.randint(len(options), ())]


def repeated(self, h):
    for _ in range(self.depth):
        h = self.inner(h).tanh()
    return h


DIFFERENT_MEMBERS = {
    "own temperature": layer(lambda self, h: h / self.t, t=lambda: 1 + torch.rand(()).item()),
    "own slope": lambda: nn.LeakyReLU(drawn(0.1, 0.3)()),
    "own depth": layer(repeated, inner=linear, depth=drawn(1, 2)),
    "own buffer": layer(lambda self, h: h * self.mask, mask=lambda: torch.rand(WIDTH)),
    "own feature order": layer(
        lambda self, h: h[:, self.order], order=lambda: torch.randperm(WIDTH)
    ),
    "own momentum": lambda: nn.BatchNorm1d(WIDTH, momentum=drawn(0.1, 0.5)()),
    "own activation": layer(lambda self, h: self.act(h), act=drawn(torch.relu, torch.tanh)),
    "own plain attribute": layer(
        lambda self, h: h * self.mask[0], mask=lambda: [torch.rand(WIDTH)]
    ),
}


class Logged(nn.Module):
    """A random layer that logs its draws in a buffer. With `replays`, it repeats that log.

    So members that train one by one can be given the very draws that they had in a stack.
    """

    def __init__(self, draw, apply):
        super().__init__()
        self.draw, self.use, self.replays, self.inner = draw, apply, False, linear()
        self.register_buffer("log", torch.zeros(MAX_DRAWS, MAX_ROWS, WIDTH))
        self.register_buffer("n_draws", counter())

    def forward(self, h):
        if not self.training:
            return h
        if self.replays:
            noise = self.log[self.n_draws, : len(h)]
            hit = bool(noise.any())
        else:
            noise = self.draw(h)  # None is a branch that is not taken, and is logged as zeros
            hit = noise is not None
            entry = F.pad(noise if hit else torch.zeros_like(h), (0, 0, 0, MAX_ROWS - len(h)))
            self.log += F.one_hot(self.n_draws, MAX_DRAWS)[:, None, None] * entry
        self.n_draws += 1
        return self.use(self, h, noise) if hit else h


def logged(draw, apply):
    return functools.partial(Logged, draw, apply)


def sometimes(uniform, draw=torch.randn_like):
    return lambda h: draw(h) if uniform() < 0.2 else None


def mix_rows(self, h, noise):
    return 0.7 * h + 0.3 * h[noise[:, 0].argsort()]


def dropout_mask(h):
    return F.dropout(torch.ones_like(h), 0.25) + 0.1


LOGGED_RANDOM = {
    "dropout mask": logged(dropout_mask, lambda self, h, noise: h * noise),
    "noise": logged(torch.randn_like, lambda self, h, noise: h + 0.1 * self.inner(noise)),
    "noise by shape": logged(lambda h: torch.rand(h.shape).to(h), lambda self, h, noise: h * noise),
    "mixup": logged(torch.rand_like, mix_rows),
    "rare mixup": logged(sometimes(lambda: random.random()), mix_rows),
    "rare noise": logged(sometimes(lambda: np.random.rand()), lambda self, h, noise: h + noise),
    "stochastic depth": logged(
        sometimes(lambda: random.random()), lambda self, h, noise: h + self.inner(h)
    ),
}
# These draws can't be repeated one by one, so a test can compare less.
UNLOGGED_RANDOM = {
    "Dropout": lambda: nn.Dropout(0.2),
    "F.dropout": layer(lambda self, h: F.dropout(h, 0.2, self.training)),
    "AlphaDropout": lambda: nn.AlphaDropout(0.1),
    "own dropout rate": lambda: nn.Dropout(drawn(0.0, 0.1, 0.4)()),
    "LSTM with dropout": recurrent(nn.LSTM, num_layers=2, dropout=0.3),
    "encoder with dropout": encoder(lambda steps: {"src_key_padding_mask": padding(steps)}, 0.2),
    "randperm": layer(lambda self, h: h + 0.3 * self.training * h[torch.randperm(len(h))]),
}

HABITS = [
    *(PLAIN, PLAIN, TRAIN_OVERRIDES, BUFFERS, CLOSURES, TIED_AND_FROZEN, IN_PLACE, ACROSS_ROWS),
    *(RARE_BRANCHES, DIFFERENT_MEMBERS, SEQUENCES, SEQUENCES),
]
LAYERS = {
    name: make
    for group in (*HABITS, LOGGED_RANDOM, UNLOGGED_RANDOM)
    for name, make in group.items()
}
