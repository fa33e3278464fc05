"""Sequence parallelism, derived from the sharded graph: `stretches` says what runs on a slice of the sequence, and
`rewrite` makes it do so."""
