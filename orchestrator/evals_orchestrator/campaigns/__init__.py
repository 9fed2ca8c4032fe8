"""Campaigns: suites that run on a cron schedule and are compared with their earlier results.

A campaign run is one execution of all the suites of a campaign, identified by its scheduled time.
The manual, messages, reports and serialized keys call a campaign run a "night" and its scheduled
time a "slot".
"""
