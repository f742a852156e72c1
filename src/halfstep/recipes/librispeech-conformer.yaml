# Conformer-CTC Large (121M parameters) for the 960 hours of LibriSpeech.
name: librispeech-conformer
task: ctc
model:
  features: {mels: 80, window_samples: 400}
  encoder: {kind: conformer, layers: 18, width: 512, heads: 8, attention_dropout: 0.1}
vocabulary: {kind: sentencepiece, algorithm: unigram, size: 128}
data:
  train: {global_batch: 2048, batch_size: 16, min_duration: 0.1, max_duration: 16.7}
  val: {batch_size: 16}
augment:
  masks: {freq_masks: 2, freq_width: 27, time_masks: 10, time_width: 0.05}
optimizer: {name: adamw, lr: 2.0, betas: [0.9, 0.98], weight_decay: 0.001}
schedule: {name: noam, model_width: 512, warmup_steps: 10000, min_lr: 1.0e-6}
trainer: {max_epochs: 1000}
