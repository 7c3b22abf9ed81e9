lr: 1e-3
width: 64
batch_size: 32
