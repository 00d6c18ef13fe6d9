# GUARD_API_KEY=... GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up
name: guard
services:
  guard:
    build: {context: .., dockerfile: deploy/Dockerfile}
    environment:
      GUARD_API_KEY: ${GUARD_API_KEY:?choose an API key}
      GUARD_LOG: /data/turns.jsonl
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:50051:50051"]
    volumes: ["guard:/data"]
    init: true # or SIGTERM is ignored until the model has loaded
    stop_grace_period: 75s
    restart: unless-stopped
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/guard.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/guard.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/guard.json:ro
    restart: unless-stopped
volumes:
  guard:
  prometheus:
