"""What `polyacc profile` consists of: operations, sweeps, inputs, providers and reports."""
