"""From files, folders and hub names to records. Nothing here imports torch."""
