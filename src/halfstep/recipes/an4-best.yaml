# The an4 recipe with Muon and stronger augmentation; about 9 minutes.
name: an4-best
task: ctc
model:
  features: {mels: 40, window_samples: 400, normalize: all_features}
  encoder:
    activation: silu
    blocks:
      - {channels: 128, kernel: 5, stride: 2, dropout: 0.05}
      - {channels: 192, kernel: 7, stride: 2, separable: true, residual: input, dropout: 0.1}
      - &block {channels: 192, kernel: 7, repeat: 2, separable: true, residual: input, dropout: 0.2, squeeze_excite: 8}
      - *block
      - *block
      - *block
vocabulary: {kind: sentencepiece, algorithm: word}
data:
  train: {batch_size: 16}
  hold_out: 0.05
augment:
  masks: {freq_masks: 2, freq_width: 10, time_masks: 3, time_width: 0.05}
  speed: {min_stretch: 0.8, max_stretch: 1.2, choices: 9}
optimizer: {name: muon, lr: 0.004, weight_decay: 0.1, betas: [0.9, 0.98]}
schedule: {name: cosine, warmup_steps: 200}
trainer: {max_steps: 4200, val_every_steps: 700, clip_norm: 5}
