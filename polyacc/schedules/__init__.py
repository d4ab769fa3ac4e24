"""Schedules that the user writes: a tree of loops over a SCoP, the steps that edit it, and its mapping to a plan."""
