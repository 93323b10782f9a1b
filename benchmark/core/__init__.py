"""What all the tools share: finding and loading a script, reading a run folder, and the console."""
