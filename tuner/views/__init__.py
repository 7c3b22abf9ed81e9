"""Views of a run for people and for other tools. All of them read the record, so none can lose data."""
