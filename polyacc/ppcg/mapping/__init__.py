"""From a schedule to a plan: the host program, and the parts from which targets build their kernels."""
