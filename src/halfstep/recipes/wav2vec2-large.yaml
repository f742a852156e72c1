# Pre-trains wav2vec 2.0 Large (317M parameters) as published for the 53,000 hours of Libri-Light.
name: wav2vec2-large
task: pretraining
model:
  encoder:
    extractor: {norm: layer, bias: true}
    layers: 24
    width: 1024
    heads: 16
    feed_forward: 4096
    norm_first: true
    input_dropout: 0
    position_dropout: 0
    dropout: 0
    attention_dropout: 0
  quantizer: {width: 768}
  final_width: 768
  target_dropout: 0
objective:
  gumbel: {end: 0.1}
data:
  train: {global_batch_seconds: 9600, batch_seconds: 75, min_duration: 2}
  val: {batch_seconds: 75, min_duration: 2}
  crop_seconds: 20
  hold_out: 0.001
optimizer: {name: adamw, lr: 0.005, betas: [0.9, 0.98], eps: 1.0e-6, weight_decay: 0.01}
schedule: {name: linear, warmup_ratio: 0.032}
trainer: {max_steps: 1000000, val_every_steps: 5000}
