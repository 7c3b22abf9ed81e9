"""The workers: Tune Trainables that run one attempt after another."""
