"""The model that docs/architecture.md follows through the passes."""

from torch import Tensor, nn
from torch.nn import functional as F


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(8, 32, bias=False), nn.Linear(8, 32, bias=False)
        self.down = nn.Linear(32, 8, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
        self.layers = nn.Sequential(Layer(), Layer())

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.layers(self.embed(input_ids)))
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def build_model() -> Model:
    return Model()
