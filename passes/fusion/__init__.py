"""Makes one op of several, to save time or memory."""
