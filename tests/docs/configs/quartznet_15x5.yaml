name: QuartzNet15x5
model:
  train_ds: {manifest_filepath: "???", batch_size: 4}
  validation_ds: {manifest_filepath: "???"}
  preprocessor: {_target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor, features: 16}
  encoder:
    _target_: nemo.collections.asr.modules.ConvASREncoder
    feat_in: 16
    activation: relu
    jasper:
      - {filters: 8, repeat: 1, kernel: [5], stride: [2], dilation: [1], dropout: 0.0, residual: false}
  optim: {name: novograd, lr: 0.01}
