"""Jobs on the frameworks that people use, unchanged, under `gpusleuth run`."""
