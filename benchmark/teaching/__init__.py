"""`plainrl copy` and `plainrl mark`: copies of a script, exercises, and their marking."""
