task: task.py:ConvNet
base: base.yaml
objective: {metric: accuracy, mode: max, use: last}

space:
  allocate|lr: {loguniform: [3e-3, 0.5]}
  allocate|optimizer.weight_decay: {loguniform: [1e-5, 1e-2]}
  allocate|mixup: {loguniform: [0.05, 1]}
  allocate|width: [8, 16, 24]

runs:
  - {name: baseline}

# Scores are compared at the end of a cycle, where the learning rate is low.
search: {trials: 16, halving: {first: 4 epochs}}
loop: {length: 12 epochs, evaluate_every: 2 epochs}
plateau: false
repeats: {folds: 3}
