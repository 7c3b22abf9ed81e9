global:
  scrape_interval: 5s
scrape_configs:
  # A search's gauges come from its driver, and a submitted job's driver runs on the head.
  - job_name: ray
    authorization:
      credentials_file: /run/secrets/ray_token
    static_configs:
      - targets: ["head:8080"]
