"""Batches in, findings out. Pure: no Redis, gRPC, Kubernetes or wall clock.

`diagnoser` files each batch in `history`. Then `slowdown`, `hangs`, `hardware`, `efficiency` and
`kernels.live` each make findings, `incidents` keeps one for each incident, and `timelines` gives it
its charts. `groups` says who waits for whom on the GPUs, and `thresholds` has the numbers
that decide on a slowdown.

Some serve files, with no running job: `kernels.job` reads profiler traces, `tables` timings, and
`postmortem` what a hung job left behind. `hardware.xid_findings` serves both.
"""
