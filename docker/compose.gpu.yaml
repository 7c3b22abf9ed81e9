# With TORCH=cuda and WORKERS=1, this gives the worker all of the machine's GPUs.
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
