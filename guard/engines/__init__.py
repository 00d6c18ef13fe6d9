"""What runs the model, with taps."""
