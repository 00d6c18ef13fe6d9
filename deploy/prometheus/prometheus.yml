global:
  scrape_interval: 15s
rule_files: [rules.yml]
scrape_configs:
  - job_name: guard
    static_configs:
      - targets: ["guard:9464"]
