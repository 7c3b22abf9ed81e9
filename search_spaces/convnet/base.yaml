width: 16
mixup: 0.2
batch_size: 64
optimizer:
  name: SGD
  lr: 0.01
  momentum: 0.9
  weight_decay: 5e-4
  groups:
    - {match: "*.bias", weight_decay: 0}
  schedule: {kind: cosine_restarts, period: 4 epochs, snapshots: true}
