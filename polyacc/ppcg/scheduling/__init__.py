"""From a SCoP to a schedule: which statement instances run in which launch, and at which parallel point."""
