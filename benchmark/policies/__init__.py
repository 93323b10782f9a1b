"""A trained policy: `plainrl.load`, `plainrl play` and `plainrl export`."""
