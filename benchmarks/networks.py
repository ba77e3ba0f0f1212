"""The networks that the benchmarks train. Those for images take the shape (n, 1, 28, 28)."""

import torch
from torch import nn

N_CATEGORIES = 16


class SmallNet(nn.Module):
    """An MLP of 16 -> 64 -> 64 -> 26 units."""

    def __init__(self, regularized=False, width=64):
        super().__init__()
        self.first, self.second = nn.Linear(16, width), nn.Linear(width, width)
        self.out = nn.Linear(width, 26)
        self.norm = nn.BatchNorm1d(width) if regularized else nn.Identity()
        self.dropout = nn.Dropout(0.1) if regularized else nn.Identity()

    def forward(self, x):
        x = torch.relu(self.norm(self.first(x)))
        return self.out(self.dropout(torch.relu(self.second(x))))


class SkipNet(SmallNet):
    """The small net with a skip connection around its second layer."""

    def forward(self, x):
        x = torch.relu(self.first(x))
        return self.out(x + torch.relu(self.second(x)))


class EmbeddingNet(nn.Module):
    """The small net with a `LayerNorm`, and an embedding of the category in the first column."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(N_CATEGORIES, 4), nn.LayerNorm(width)
        self.first, self.second = nn.Linear(4 + 15, width), nn.Linear(width, width)
        self.out = nn.Linear(width, 26)

    def forward(self, x):
        x = torch.cat([self.embedding(x[:, 0].long()), x[:, 1:]], dim=1)
        x = torch.relu(self.norm(self.first(x)))
        return self.out(torch.relu(self.second(x)))


class UnstackableNet(SmallNet):
    """The small net without its leading units that no row activates, counted with `.item()`."""

    def forward(self, x):
        x = torch.relu(self.first(x))
        start = (x.amax(0) > 0).int().argmax().item()
        x = nn.functional.linear(x[:, start:], self.second.weight[:, start:], self.second.bias)
        return self.out(torch.relu(x))


class WideNet(nn.Module):
    """An MLP of 784 -> 256 -> 256 -> 10 units."""

    def __init__(self, width=256):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(784, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 10),
        )

    def forward(self, x):
        return self.layers(x.view(x.size(0), -1))


class LeNet(nn.Module):
    """LeNet-5, with `width` channels in its second convolution and the rest in proportion."""

    def __init__(self, width=16):
        super().__init__()
        channels, first, second = (size * width // 16 for size in (6, 120, 84))
        self.conv1, self.conv2 = nn.Conv2d(1, channels, 5), nn.Conv2d(channels, width, 5)
        self.fc1, self.fc2 = nn.Linear(16 * width, first), nn.Linear(first, second)
        self.fc3 = nn.Linear(second, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(torch.relu(self.conv1(x)), 2)
        x = nn.functional.max_pool2d(torch.relu(self.conv2(x)), 2)
        return self.fc3(torch.relu(self.fc2(torch.relu(self.fc1(x.flatten(1))))))


class RowGRU(nn.Module):
    """A GRU over the 28 rows of an image."""

    layer = nn.GRU

    def __init__(self, width=32):
        super().__init__()
        self.recurrent, self.out = self.layer(28, width, batch_first=True), nn.Linear(width, 10)

    def forward(self, x):
        return self.out(self.recurrent(x.squeeze(1))[0][:, -1])


class RowLSTM(RowGRU):
    """An LSTM over the 28 rows of an image."""

    layer = nn.LSTM


class RowTransformer(nn.Module):
    """torch's transformer encoder, with two layers and four heads, over the rows of an image."""

    def __init__(self, width=32, dropout=0.1):
        super().__init__()
        self.first, self.out = nn.Linear(28, width), nn.Linear(width, 10)
        self.positions = nn.Parameter(0.1 * torch.randn(28, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        return self.out(self.encoder(self.first(x.squeeze(1)) + self.positions).mean(1))
