"""The two modules that users name in their own pods and scripts. The collector is gpu/kernels."""
