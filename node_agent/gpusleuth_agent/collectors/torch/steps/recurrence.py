"""The functions from which recurrence.bpf.c tells steps."""

from gpusleuth_agent.collectors.torch.steps import products
from gpusleuth_agent.uprobes.groups import At

PROBES = (*products.probes("on_product_start"), *products.probes("on_product_end", At.EXITS))
