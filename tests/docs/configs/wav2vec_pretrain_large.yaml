model:
  train_ds: {manifest_filepath: "???", batch_size: 4}
  validation_ds: {manifest_filepath: "???"}
  conv_feature_encoder: {conv_feature_layers: [[8, 20, 10], [8, 16, 16]]}
  transformer_encoder:
    conv: {conv_pos: 8, conv_pos_groups: 2}
    encoder: {encoder_layers: 1, embedding_dim: 16, ffn_embedding_dim: 16, num_attention_heads: 2}
  quantizer: {latent_vars: 8}
  final_dim: 8
