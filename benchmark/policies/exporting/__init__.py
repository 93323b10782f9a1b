"""The parts of `plainrl export`."""
