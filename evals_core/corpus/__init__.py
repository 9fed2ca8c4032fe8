"""Corpus metrics: functions of statistics that are summed over all cases."""
