"""What `polyacc profile` and `python -m polybench` measure with: sweeps, inputs, providers, verification, reports."""
