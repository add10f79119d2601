"""One cause per module, each with `examine(context) -> Hypothesis | None`. None is listed anywhere.

A module's docstring says what evidence convicts its cause and what acquits it. A cause that can
delay a job without its rank standing out sets `HAS_INDICATORS`, and has its signals in
gpusleuth_core.columns.indicators.
"""
