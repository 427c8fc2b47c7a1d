"""A small language model, which predicts each byte from those before it."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy


class ByteModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        states, _ = self.memory(self.embedding(input_ids))
        logits = self.head(states)
        loss = cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}
