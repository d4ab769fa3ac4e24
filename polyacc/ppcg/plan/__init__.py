"""The plan: a host program and its kernels as structured code, which every mapping produces."""
