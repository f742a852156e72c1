init_from_nemo_model: null
model:
  train_ds: {manifest_filepath: "???", batch_size: 4}
  validation_ds: {manifest_filepath: "???"}
  char_labels: {update_labels: false, labels: null}
  optim: {name: adamw, lr: 0.0001}
