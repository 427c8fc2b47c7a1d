"""Paragraphs of the language reference that comes with Python, as tokens."""

from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from transformers import AutoTokenizer


class Paragraphs(Dataset[Tensor]):
    """The first few of each topic. `topics` has each one's."""

    def __init__(self, tokenizer: str, per_topic: int, length: int) -> None:
        topic_of: dict[str, str] = {}
        for topic, text in sorted(topics.items()):
            paragraphs = (" ".join(each.split()) for each in text.split("\n\n"))
            prose = [
                each for each in paragraphs if each.endswith(".") and len(each) > 40
            ]
            for paragraph in prose[:per_topic]:
                topic_of.setdefault(paragraph, topic)  # Some come in several topics.
        encode = AutoTokenizer.from_pretrained(tokenizer)
        self.tokens = encode(
            list(topic_of), truncation=True, max_length=length
        ).input_ids
        self.topics = list(topic_of.values())

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(self.tokens[index])


def pad(texts: list[Tensor]) -> dict[str, Tensor]:
    """The model shifts the labels itself, and ignores those that are -100."""
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels != -100).long(),
        "labels": labels,
    }
