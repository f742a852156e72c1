# A small character-level GPT for a text such as Tiny Shakespeare; about 3 minutes.
name: shakespeare
task: language
default_tokenizer: characters
model:
  layers: 4
  heads: 4
  width: 128
  feed_forward: 336
  context: 64
  positions: rotary
  norm: rms
  activation: swiglu
  bias: false
  vocabulary_multiple: 16
data:
  train: {batch_size: 12}
  split: [9, 1, 0]
optimizer: {name: muon, lr: 0.004, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {name: linear, warmup_steps: 100, hold_ratio: 0.4}
trainer: {max_steps: 2000, val_every_steps: 500, clip_norm: 1}
