"""Published architectures at tiny sizes, each with a batch."""

import torch
import transformers as hf

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


def text(batch=2, length=5):
    ids = torch.randint(3, 30, (batch, length))
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.roll(1, 1)}


def images(batch=2, length=5):
    return {"pixel_values": torch.randn(batch, 3, 32, 32), "labels": torch.randint(2, (batch,))}


def speech(batch=2, length=5):
    return {"input_features": torch.randn(batch, 8, 12), "labels": torch.randint(3, 30, (batch, length))}


WHISPER = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 16}
TOKENS = {"bos_token_id": 1, "eos_token_id": 1}
WHISPER |= {"pad_token_id": 1, "decoder_start_token_id": 1, **TOKENS}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
STAGES = {"hidden_sizes": [8, 12], "depths": [1, 1]}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
ARCHITECTURES = {
    "BertForMaskedLM": (text, {"vocab_size": 30, **SMALL}),
    "GPT2LMHeadModel": (text, {"vocab_size": 30, "n_embd": 16, "n_layer": 1, "n_head": 2, **TOKENS}),
    "LlamaForCausalLM": (text, {"vocab_size": 30, "num_key_value_heads": 1, **SMALL}),
    "T5ForConditionalGeneration": (text, {"vocab_size": 30, **T5}),
    "ViTForImageClassification": (images, {"image_size": 32, **SMALL}),
    "WhisperForConditionalGeneration": (speech, {"vocab_size": 30, **WHISPER}),
    "ResNetForImageClassification": (images, {"embedding_size": 8, **STAGES}),
    "ConvNextForImageClassification": (images, {"num_stages": 2, **STAGES}),
}


def build(name):
    """Without dropout, so that the two libraries can be compared in training."""
    torch.manual_seed(0)
    kind = getattr(hf, name)
    config = kind.config_class(**ARCHITECTURES[name][1])
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return kind(config).train()
