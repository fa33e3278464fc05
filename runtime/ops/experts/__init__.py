"""Takes tokens to their experts and back."""
