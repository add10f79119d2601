"""The fault lab: real jobs, real faults, and a score of what gpusleuth said. See docs/lab.md."""
