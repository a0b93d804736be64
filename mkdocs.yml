site_name: flare-fl
site_dir: build/site
strict: true
# With no web fonts and no repo_url, a page asks no other host for anything.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
hooks: [.ci/docs_checks.py]
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Guides:
      - guides/your-model.md
      - guides/simulation.md
      - guides/metrics.md
      - guides/examples.md
      - guides/deployment.md
      - guides/devices.md
      - guides/changing-tasks.md
      - guides/raspberry-pi.md
      - guides/android.md
      - guides/docker.md
      - guides/proxies.md
      - guides/gateways.md
      - guides/monitoring.md
      - guides/suspects.md
      - guides/data-plan.md
      - guides/traffic.md
      - guides/security.md
      - guides/privacy.md
      - guides/exporting.md
      - guides/flower.md
  - Reference:
      - reference/task-file.md
      - reference/settings.md
      - reference/flower.md
      - reference/rounds.md
      - reference/run-folder.md
      - reference/status.md
      - reference/privacy.md
      - reference/algorithms.md
      - reference/built-in-tasks.md
      - reference/link.md
      - reference/round-protocol.md
      - reference/codec.md
      - reference/broker.md
      - reference/architecture.md
  - Measurements:
      - Method: measurements/index.md
      - measurements/accuracy.md
      - measurements/traffic.md
      - measurements/data-plan.md
      - measurements/speed.md
      - measurements/scale.md
      - measurements/faults.md
      - measurements/suspects.md
      - measurements/privacy.md
      - measurements/comparison.md
      - measurements/paper.md
  - glossary.md
