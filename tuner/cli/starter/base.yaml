# The config that the task's setup receives. A search changes some of these keys in each trial.
lr: 1e-3
batch_size: 64
model:
  width: 32
