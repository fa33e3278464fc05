"""From a file, a hub name or a builder to a module. `source` is the way in."""
