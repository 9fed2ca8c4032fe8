"""Agent tasks: running an agent in a workspace, verifying its work, and scoring the result."""
