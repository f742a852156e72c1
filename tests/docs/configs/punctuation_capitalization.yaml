model:
  train_ds: {ds_item: "???", text_file: text_train.txt, labels_file: labels_train.txt}
  validation_ds: {ds_item: "???", text_file: text_dev.txt, labels_file: labels_dev.txt}
  language_model: {pretrained_model_name: bert-base-uncased}
  punct_head: {num_fc_layers: 1}
