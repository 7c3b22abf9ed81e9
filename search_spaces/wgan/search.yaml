task: task.py:WGAN
base: base.yaml
objective: {metric: frechet, mode: min}

space:
  allocate|generator.lr: {loguniform: [1e-4, 1e-2]}
  allocate|critic.lr: {loguniform: [1e-4, 1e-2]}
  allocate|penalty: {loguniform: [0.1, 20]}
  allocate|critic_updates: {int: [2, 5]}

runs:
  - {name: paper}

search: {trials: 16}
loop: {length: 1500 steps, evaluate_every: 100 steps}
