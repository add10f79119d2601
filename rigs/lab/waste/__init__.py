"""Jobs that were always slow, each of which is mended in mid-run to measure the true gain."""
