"""Makes a generator from a transformers model, by tracing the model's own code."""
