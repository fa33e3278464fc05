"""Pipeline parallelism: `cuts` chooses the calls to cut after, `partition` the ops, and `stages` makes the graphs."""
