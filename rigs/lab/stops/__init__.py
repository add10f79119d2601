"""Jobs that stop for good, in many ways at once, and their innocent twins."""
