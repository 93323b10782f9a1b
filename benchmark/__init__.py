"""Tools that work on runs: play, sweep, report and speed."""
