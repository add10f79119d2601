"""The services under faults: real servers and processes, fed through real uplinks."""
