"""The measurements behind the manual: speed, and comparisons with peers."""
