"""Ways to run a block that keep less of it on the device."""
