"""The parts of controller_scale.py: made-up clusters that replay recorded GPU jobs."""
