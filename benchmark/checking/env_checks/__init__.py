"""The parts of `plainrl check-env`."""
