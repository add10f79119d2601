"""Asks NCCL's RAS service, which runs in every process from NCCL 2.24 on, how the job stands.

It knows what the probes cannot: how far every rank on every node has come, and who has stopped
answering. `watch` decides when to ask, `listeners` whom it is safe to ask, `client` asks, and
`gpusleuth_core.ras` reads the reply.
"""
