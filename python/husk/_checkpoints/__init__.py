"""Makes a transformers model of a checkpoint, with its quantized weights as they are stored."""
