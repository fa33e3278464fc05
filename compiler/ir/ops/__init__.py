"""What the compiler knows of each op.

`record.py` defines the record, `records/` declares one for each op, `table.py` looks it up, and `queries.py` applies
it to a node.
"""
