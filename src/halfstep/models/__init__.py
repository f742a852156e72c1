"""Networks: tensors in, tensors out, and a FLOP count."""
