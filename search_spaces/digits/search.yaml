task: task.py:Digits
base: base.yaml
objective: {metric: accuracy, mode: max}
space:
  allocate|lr: {loguniform: [1e-4, 0.1]}
  allocate|width: {logint: [16, 256]}
  allocate|batch_size: [16, 32, 64]
search: {trials: 20}
loop: {length: 20 epochs}
