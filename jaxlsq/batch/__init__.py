"""One driver for eager and traced calls: the stages of a fit, many starts, and refits."""
