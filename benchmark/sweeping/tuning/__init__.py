"""The parts of `plainrl tune`."""
