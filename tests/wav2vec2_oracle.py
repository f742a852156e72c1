"""Tiny random wav2vec 2.0 models of transformers, saved as its users save them."""

import json

import torch

TOKENS = ["<s>", "A", "<pad>", "<unk>", "|", "B", "C", "'"]
BASE = dict(feat_extract_norm="group", do_stable_layer_norm=False, conv_bias=False)
LARGE = dict(feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True, num_conv_pos_embeddings=7)
TINY = dict(
    vocab_size=len(TOKENS),
    pad_token_id=2,
    hidden_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=40,
    conv_dim=[12, 20, 16, 16],
    conv_kernel=[10, 3, 8, 4],
    conv_stride=[5, 2, 4, 4],
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=3,
    codevector_dim=8,
    proj_codevector_dim=8,
    num_codevectors_per_group=4,
)


def save_tiny(folder, kind="Wav2Vec2ForCTC", normalize=True, lower=False, shard="1GB", **settings):
    """The model and its processor. No weight keeps a value, such as 0 or 1, that would hide a mistake."""
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind)(transformers.Wav2Vec2Config(**TINY | settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size=shard)
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(TOKENS)}))
    processor = transformers.Wav2Vec2Processor(
        feature_extractor=transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize),
        tokenizer=transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), do_lower_case=lower),
    )
    processor.save_pretrained(folder)
    return model, processor


@torch.no_grad()
def their_log_probs(model, processor, wave):
    values = processor(audio=wave, sampling_rate=16000, return_tensors="pt").input_values
    return model(values.to(model.dtype)).logits[0].log_softmax(1)
