"""The programs that the ranks run. Each is mostly bound by its device."""
