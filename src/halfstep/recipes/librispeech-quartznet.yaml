# QuartzNet 15x5 (18.9M parameters) for the 960 hours of LibriSpeech.
name: librispeech-quartznet
task: ctc
model:
  encoder:
    blocks:
      - {channels: 256, kernel: 33, stride: 2, separable: true}
      - &b1 {channels: 256, kernel: 33, repeat: 5, separable: true, residual: input}
      - *b1
      - *b1
      - &b2 {channels: 256, kernel: 39, repeat: 5, separable: true, residual: input}
      - *b2
      - *b2
      - &b3 {channels: 512, kernel: 51, repeat: 5, separable: true, residual: input}
      - *b3
      - *b3
      - &b4 {channels: 512, kernel: 63, repeat: 5, separable: true, residual: input}
      - *b4
      - *b4
      - &b5 {channels: 512, kernel: 75, repeat: 5, separable: true, residual: input}
      - *b5
      - *b5
      - {channels: 512, kernel: 87, dilation: 2, separable: true}
      - {channels: 1024, kernel: 1}
vocabulary:
  labels: [" ", a, b, c, d, e, f, g, h, i, j, k, l, m, "n", o, p, q, r, s, t, u, v, w, x, "y", z, "'"]
data:
  train: {global_batch: 256, batch_size: 32, max_duration: 16.7, trim_silence: true}
augment:
  masks: {rect_masks: 5, rect_freq: 50, rect_time: 120}
  speed: {min_stretch: 0.9, max_stretch: 1.1, choices: 3}
optimizer: {name: novograd, lr: 0.01, betas: [0.95, 0.5], weight_decay: 0.001}
schedule: {name: cosine, warmup_steps: 1000}
trainer: {max_epochs: 400}
