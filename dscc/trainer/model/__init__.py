"""A trainer's model, as the stand-in for its compiled programs."""
