# Pre-trains wav2vec 2.0 Base (95M parameters) as published for the 960 hours of LibriSpeech.
name: wav2vec2-base
task: pretraining
model:
  features: {normalize: false}
  encoder:
    extractor: {gradient_scale: 0.1}
    layer_drop: 0.05
objective: {feature_weight: 10}
data:
  train: {global_batch_seconds: 5600, batch_seconds: 87.5, min_duration: 2}
  val: {batch_seconds: 87.5, min_duration: 2}
  crop_seconds: 15.625
  hold_out: 0.01
optimizer: {name: adamw, lr: 0.0005, betas: [0.9, 0.98], eps: 1.0e-6, weight_decay: 0.01}
schedule: {name: linear, warmup_ratio: 0.08}
trainer: {max_steps: 400000, val_every_steps: 5000}
