"""The one model of a run that every view renders: the terminal, the notebook, the report, JSON and the trackers."""
