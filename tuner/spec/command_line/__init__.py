"""The `KEY=VALUE` arguments that change a search file, or one config of a run."""
