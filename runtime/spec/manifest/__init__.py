"""What a saved program records, and the migration of its earlier formats."""
