"""The record of each op, in a file for each family. An op that has none gets the defaults."""
