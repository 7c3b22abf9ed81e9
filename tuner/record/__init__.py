"""The run folder: its ledger, files, retention and lock. It can be read with nothing else of tuner."""
