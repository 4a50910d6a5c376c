"""Language models: reading checkpoints, tracing a decoder, and generating text."""
