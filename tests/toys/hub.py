"""Tiny models of Hugging Face, made from configs so that nothing is downloaded."""

import torch
import transformers

BACKBONE = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
WIDTHS = {
    "d_model": 32,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "num_queries": 12,
}
DEPTHS = {"encoder_layers": 1, "decoder_layers": 2}
DEPTHS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"patch_size": 8}


def detector_config(kind):
    if kind == "Yolos":
        options = {"intermediate_size": 16, "image_size": [64, 64]}
        return transformers.YolosConfig(**VIT, **options, num_detection_tokens=12)
    if kind == "RTDetr":
        backbone = transformers.RTDetrResNetConfig(**BACKBONE, out_indices=[2, 3, 4])
        options = {"encoder_in_channels": [8, 16, 16], "encoder_hidden_dim": 32}
        options |= {"decoder_in_channels": [32] * 3}
    else:
        backbone = transformers.ResNetConfig(**BACKBONE, out_features=["stage4"])
        options = {"num_feature_levels": 1} if kind == "DeformableDetr" else {}
    make = getattr(transformers, f"{kind}Config")
    return make(backbone_config=backbone, **WIDTHS, **DEPTHS, **options)


def save_detector(kind, folder, labels):
    torch.manual_seed(0)
    config = detector_config(kind)
    config.num_labels = labels
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(folder)


def save_dinov2(folder):
    """Wide, so that its weights far outweigh an adapter's."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**VIT | {"hidden_size": 192}, image_size=16)
    transformers.Dinov2Model(config).save_pretrained(folder)
