"""From the user's files to batches: `reading` finds records, `encoding` makes tokens, and the rest makes rows."""
