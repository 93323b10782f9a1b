"""`plainrl check`, `check-env` and `check-device`. The test suite runs the same checks on PlainRL's own scripts."""
