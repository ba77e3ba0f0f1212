"""The wide and recurrent networks of the training benchmark."""

from torch import nn


class WideNet(nn.Module):
    """784 -> 256 -> 256 -> 10."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        )

    def forward(self, x):
        return self.layers(x.view(x.size(0), -1))


class RowLSTM(nn.Module):
    """An LSTM over the rows of an image, which can't be stacked."""

    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(28, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.out(self.lstm(x.squeeze(1))[0][:, -1])
