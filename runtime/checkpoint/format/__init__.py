"""A checkpoint's files: the index, the shards, and the folder that holds them."""
