"""Schedules that the user writes."""
