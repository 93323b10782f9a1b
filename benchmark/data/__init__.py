"""Logs in, data sets out: `plainrl dataset`."""
