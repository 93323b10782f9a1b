"""`plainrl SCRIPT`: checks before a run, and explanations after a failure."""
