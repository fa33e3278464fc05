"""Pipeline parallelism: `cuts` chooses where to cut, and `stages` makes a graph for each stage."""
