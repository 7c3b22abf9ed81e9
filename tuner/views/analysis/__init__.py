"""What the trials of a run say about its parameters."""

MIN_TRIALS = 8  # with a score, for leaders to stand out and for a model to be fitted
MIN_CRASHES = 3  # fewer may have been chance
