"""Opening and saving transformers' checkpoints with quantized weights. Nothing here is public."""
