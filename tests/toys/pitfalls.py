"""Padded sentences, and models on which a number could go wrong without a word."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm
from torch.utils.data import TensorDataset, random_split

from toys.faults import trip


def sentences(count=12, padded=True, mapping=False):
    """One of them has no label at all."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(9, (count, 6), generator=generator)
    labels = tokens.clone()
    for row in range(count if padded else 0):
        labels[row, [5, 2, 6, 0, 3][row % 5] :] = -100
    if mapping:
        return [{"input_ids": t, "labels": own} for t, own in zip(tokens, labels)]
    return list(zip(tokens, labels))


class Tagger(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(9, 4, sparse=sparse)
        self.head = nn.Linear(4, 9)

    def forward(self, tokens):
        trip("step" if self.training else "evaluate")
        return self.head(self.table(tokens)).mT


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(vocab_size=9, **sizes, **drops))


def noise(count):
    inputs = torch.randn(count, 4)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def part_of_noise(part):
    return random_split(noise(24), [12, 12])[part]


def named(classes, seed=0):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))
    dataset = TensorDataset(inputs, torch.arange(8) % 2)
    dataset.classes = classes
    return torch.utils.data.Subset(dataset, range(8))


def holes():
    return [None] * 4 + list(named([]))


def readable(samples):
    kept = [sample for sample in samples if sample is not None]
    return torch.utils.data.default_collate(kept) if kept else None


class Normed(nn.Sequential):
    def __init__(self):
        layers = [parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Tanh()]
        super().__init__(*layers, spectral_norm(nn.Linear(4, 3)))

    def forward(self, inputs):
        trip("step" if self.training else "evaluate")
        return super().forward(inputs)


class Probe(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 3)
        )


class Forgetful(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.adapter = nn.Linear(4, 3)


class InBfloat16(nn.Linear):
    def __init__(self):
        super().__init__(4, 3, dtype=torch.bfloat16)

    def forward(self, inputs):
        return super().forward(inputs.bfloat16())


class Forwarding(torch.utils.data.IterableDataset):
    """Hands a stream's state on, but not its epoch."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        for row in self.stream:
            yield torch.full((4,), row["n"] / 24), row["n"] % 3

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


def hub_stream(kind):
    from datasets import Dataset, interleave_datasets
    from datasets.distributed import split_dataset_by_node

    def numbers(*bounds, shards=1):
        return Dataset.from_dict({"n": range(*bounds)}).to_iterable_dataset(shards)

    if kind == "interleaved":
        shuffled = numbers(24).shuffle(seed=1, buffer_size=8)
        return Forwarding(interleave_datasets([shuffled, numbers(24, 48)]))
    if kind == "unseeded":
        shuffled = numbers(24, shards=4).shuffle(buffer_size=2)
        return Forwarding(
            split_dataset_by_node(shuffled, torch.distributed.get_rank(), 2)
        )
    return Forwarding(numbers(24))


class Exported(nn.Linear):
    def __init__(self, kind):
        super().__init__(4, 3)
        self.kind = kind

    def forward(self, inputs):
        if self.kind == "chunked":
            return torch.cat(
                [nn.Linear.forward(self, part) for part in inputs.split(8)]
            )
        scores = super().forward(inputs.div_(2))
        if self.training:
            return scores
        return {"mean": scores - scores.mean(1, keepdim=True), "input": scores}


def hub_model(kind):
    """Its base is the same for any seed, as a pretrained one is."""
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 1}
    torch.manual_seed(0)
    if kind == "vision":
        config = transformers.ViTConfig(image_size=4, patch_size=2, **sizes)
        return transformers.ViTForImageClassification(config)
    config = transformers.BertConfig(vocab_size=9, **sizes)
    tuning = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    return peft.get_peft_model(
        transformers.BertForSequenceClassification(config), tuning
    )


def hub_samples(kind):
    if kind == "vision":
        return [
            {"pixel_values": torch.rand(3, 4, 4), "labels": n % 2} for n in range(8)
        ]
    return [{"input_ids": torch.randint(9, (5,)), "labels": n % 2} for n in range(8)]
