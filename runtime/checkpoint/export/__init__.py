"""From a checkpoint to a folder that is loaded without dscc."""
