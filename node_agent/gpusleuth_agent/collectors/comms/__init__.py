"""Collectives, and the network under them."""
