"""Tokenises a source into the cache: all of it ahead of a run, or as a stream while the run goes on."""
