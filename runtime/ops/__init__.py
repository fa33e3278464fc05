"""What emitted code calls."""
