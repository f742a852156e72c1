"""Loss, metrics and inference for each kind of model."""
