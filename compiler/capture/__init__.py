"""From a model to a graph. `model` is the way in."""
