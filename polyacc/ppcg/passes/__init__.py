"""Passes from SCoP to SCoP before scheduling, and from plan to plan after mapping. `pipeline.py` orders them."""
