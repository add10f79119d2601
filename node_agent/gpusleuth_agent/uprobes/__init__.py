"""Puts probes on functions in a job's processes, safely and within a budget.

A collector declares a ProbeGroup (groups.py) and hands it to Uprobes (service.py), which finds the
symbols (elf.py, sites.py), attaches them (links.py) and detaches them whenever they have cost their
share of the job's time (budget.py).
"""
