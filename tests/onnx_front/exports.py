"""Networks written in PyTorch, and their exports."""

import io
import warnings

import onnx
import torch
from torch import nn


class Cnn(nn.Module):
    sample = staticmethod(lambda n: torch.randn(n, 3, 9, 9))

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4, momentum=0.25), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1, groups=2, bias=False), nn.BatchNorm2d(4), nn.Tanh())
        self.pool, self.fc = nn.MaxPool2d(2), nn.Linear(16, 3)

    def forward(self, x):
        x = self.stem(x)
        x = self.pool(x + self.block(x))
        return self.fc(x.view(x.size(0), -1))


class Recurrent(nn.Module):
    sample = staticmethod(lambda n: torch.randn(n, 5, 4))

    def __init__(self):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][:, -1])


class Transformer(nn.Module):
    """With a causal mask, a table of positions and a scale, none of which is a parameter.

    Heads of 16 make the attention's scale a power of 2, which the file's float32 holds exactly.
    """

    sample = staticmethod(lambda n: torch.randint(11, (n, 6)))

    def __init__(self):
        super().__init__()
        self.embedding, self.first = nn.Embedding(11, 32), nn.Parameter(torch.zeros(1, 1, 32))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 16, 0, batch_first=True) for _ in range(2))
        self.fc = nn.Linear(32, 3)
        angles = torch.arange(20)[:, None] / 2 ** torch.arange(16)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(7))

    def forward(self, tokens):
        x = torch.cat([self.first.expand(tokens.size(0), -1, -1), self.embedding(tokens) * 3], 1)
        x = x + self.positions[: x.size(1)]
        for layer in self.layers:
            x = layer(x, self.mask)
        return self.fc(x.mean(1))


def export(net, batch=None, *, training=True, **options):
    """Export without constant folding. The batch size is symbolic, unless one is given."""
    file, modes = io.BytesIO(), torch.onnx.TrainingMode
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net,
            (net.sample(batch or 2),),
            file,
            dynamo=False,
            training=modes.TRAINING if training else modes.EVAL,
            do_constant_folding=False,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes=None if batch else {"x": {0: "batch"}, "y": {0: "batch"}},
            **options,
        )
    model = onnx.load_from_string(file.getvalue())
    # Exporting runs the network, which updates its batch norm statistics.
    stored = {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in model.graph.initializer}
    net.load_state_dict({name: stored.get(name, tensor) for name, tensor in before.items()})
    return model


def batches(net, count, size=4):
    return [(net.sample(size), torch.randint(3, (size,))) for _ in range(count)]
