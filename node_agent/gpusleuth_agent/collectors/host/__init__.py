"""CPUs, memory and disks, and how processes end."""
