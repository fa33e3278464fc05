"""From records to tokens and labels on disk. Nothing here imports torch."""
