model:
  micro_batch_size: 2
  encoder_seq_length: 16
  num_layers: 2
  hidden_size: 16
  num_attention_heads: 2
  pipeline_model_parallel_size: 1
  data: {data_prefix: "???", splits_string: "8,1,1"}
