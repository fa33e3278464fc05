"""Running a micro-batch on the tokens that its loss needs. The host lists them, and the ops read that list."""
