"""Plans, layouts, the manifest and errors, as plain data. Nothing here imports torch."""
