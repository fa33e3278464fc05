"""What surrounds a process: files, the hub, launchers, signals and time-outs. Nothing here imports torch."""
