"""Views of a run for other tools. All of them read the record, so none can slow training or lose data."""
