"""From a graph to Python source. `source` is the way in."""
