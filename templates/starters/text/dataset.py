"""Paragraphs of the reference that comes with Python. Replace this with your own text."""

from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset


class Paragraphs(Dataset[Tensor]):
    """A sample is the first bytes of a paragraph."""

    def __init__(self, length: int) -> None:
        topic_of = {}
        for topic, text in sorted(topics.items()):
            for paragraph in text.split("\n\n"):
                start = " ".join(paragraph.split()).encode()[: length + 1]
                if len(start) > 16:
                    topic_of.setdefault(start, topic)  # Some come in several topics.
        self.texts = list(topic_of)
        self.topics = list(topic_of.values())

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(list(self.texts[index]))


def pad(texts: list[Tensor]) -> dict[str, Tensor]:
    """Each label is the byte that follows its input. The loss ignores -100."""
    inputs = [text[:-1] for text in texts]
    labels = [text[1:] for text in texts]
    return {
        "input_ids": pad_sequence(inputs, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }
