noise: 16
width: 128
batch_size: 64
penalty: 10
critic_updates: 5
generator: {name: Adam, lr: 1e-4, betas: [0.5, 0.9], schedule: linear}
critic: {name: Adam, lr: 1e-4, betas: [0.5, 0.9], schedule: linear}
