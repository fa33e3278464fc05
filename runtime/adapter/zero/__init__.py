"""What ZeRO needs: its parameter groups, its partitions, and how stage 3 moves them."""
