"""What PyTorch does: steps, operators, loaders and process groups."""
