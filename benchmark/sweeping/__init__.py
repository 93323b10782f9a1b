"""`plainrl sweep` and `plainrl tune`, here or on Slurm."""
