# A Ray head, workers and shared storage on one machine. docs/clusters.md shows how to use it.
name: tuner

x-node: &node
  image: tuner:${TORCH:-cpu}
  init: true
  shm_size: 2gb
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?export RAY_AUTH_TOKEN=$$(ray get-auth-token --generate)}
  volumes:
    - runs:/runs

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        TORCH: ${TORCH:-cpu}
    command: ray start --block --head --port=6379 --num-cpus=0 --dashboard-host=0.0.0.0 --dashboard-port=8265 --metrics-export-port=8080
    ports:
      - 127.0.0.1:8265:8265
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 5s
      retries: 20

  worker:
    <<: *node
    pull_policy: never
    command: ray start --block --address=head:6379 --num-cpus=${WORKER_CPUS:-2}
    restart: on-failure
    depends_on:
      head:
        condition: service_healthy
    deploy:
      replicas: ${WORKERS:-2}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
    secrets: [ray_token]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/search.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/search.json:/etc/grafana/search.json:ro
    ports:
      - 127.0.0.1:3000:3000

secrets:
  ray_token:
    environment: RAY_AUTH_TOKEN

volumes:
  runs:
