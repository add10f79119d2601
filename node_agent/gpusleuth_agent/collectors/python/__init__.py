"""The interpreter: its pauses and its stacks."""
