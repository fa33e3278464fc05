"""Long rows. The token passes have put ops on lists; these give each rank a share of those, and cut it into tiles."""
