"""Statistical tests of shape, difference maps, and statistics of runs."""
