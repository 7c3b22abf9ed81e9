"""The bridge to Optuna: its samplers and pruners, each on an in-memory study that follows the ledger."""
