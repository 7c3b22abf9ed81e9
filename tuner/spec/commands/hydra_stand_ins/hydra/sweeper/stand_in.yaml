# Lets a single run compose a config that chooses a sampler of the Optuna sweeper, whose plugin is not installed.
defaults:
  - sampler: stand_in
