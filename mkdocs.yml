site_name: fednpg
site_description: Federated reinforcement learning with natural policy gradients
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [src]

theme:
  name: material
  font: false  # A web font would be loaded from the network.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            members_order: source
            filters: ["!^_"]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Your own environment: guide.md
      - When a run does not learn: troubleshooting.md
      - Safeguards for a plant: safety.md
      - Fewer steps, by replay: replay.md
      - Training across sites: deployment.md
      - Your own control loop: own-loop.md
      - Differential privacy: privacy.md
      - Sites that lie: robustness.md
      - Ray: ray.md
      - PettingZoo: pettingzoo.md
      - Your own algorithm or network: extending.md
      - Sweeps and reports: studies.md
      - Other tools: recipes.md
  - Method:
      - The default learner: method.md
      - FedNPG-ADMM and the paper: paper.md
      - fednpg-lean: lean.md
      - What the server learns: security.md
      - Aggregation: aggregation.md
  - Results:
      - Benchmarks: benchmarks.md
      - The suite: suite.md
      - Homes with batteries: homes.md
      - Junctions: junctions.md
      - Glucose control: glucose.md
      - The paper, reproduced: reproduction.md
  - Reference:
      - Settings: settings.md
      - Python API: api.md
      - Environments: environments.md
      - Logs and controllers: logs.md
      - Runs and policies: runs.md
      - Sites: sites.md
      - The algorithm interface: algorithms.md
      - Reports: reports.md
      - Glossary: glossary.md
      - Changelog: repository/CHANGELOG.md
  - Development:
      - Architecture: architecture.md
      - Promises: promises.md
