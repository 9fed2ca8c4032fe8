"""The page renderers: functions from a DashboardContext and query parameters to HTML."""
