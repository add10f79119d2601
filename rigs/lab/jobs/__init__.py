"""The lab's workloads. Each module is one rank's program."""
