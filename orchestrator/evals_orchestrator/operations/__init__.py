"""The logic of the commands that check suites, gate stored runs and operate the fleet."""
