name: QuartzNet15x5
model:
  train_ds:
    manifest_filepath: ???
    augmentor:
      rir_noise_aug: {prob: 1.0, rir_manifest_path: "???", noise_manifest_paths: "???", bg_noise_manifest_paths: "???"}
  validation_ds: {manifest_filepath: "???"}
  preprocessor: {_target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor, features: 16}
  encoder:
    _target_: nemo.collections.asr.modules.ConvASREncoder
    feat_in: 16
    activation: relu
    jasper:
      - {filters: 8, repeat: 1, kernel: [5], stride: [2], dilation: [1], dropout: 0.0, residual: false}
  optim: {name: novograd, lr: 0.01}
