site_name: eqx_rl
site_description: Reinforcement-learning components as Equinox modules

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections]

nav:
  - Quick start: index.md
  - Tutorials:
      - tutorials/index.md
      - tutorials/first_agent.md
      - tutorials/new_algorithm.md
      - tutorials/paper_figure.md
  - architecture.md
  - glossary.md
  - Guides:
      - guides/index.md
      - guides/training.md
      - guides/not_learning.md
      - guides/populations.md
      - guides/buffers.md
      - guides/files.md
      - guides/datasets.md
      - guides/goals.md
      - guides/export.md
      - guides/tuning.md
      - guides/sweeps.md
      - guides/comparing.md
      - guides/reporting.md
      - guides/videos.md
      - guides/command_line.md
      - guides/machines.md
      - guides/environments.md
      - guides/suites.md
      - guides/wrappers.md
      - guides/networks.md
      - guides/memory.md
      - guides/exploration.md
      - guides/own_loop.md
      - guides/gymnasium.md
      - guides/physics.md
      - guides/meta_gradients.md
      - guides/evolution.md
      - guides/teams.md
      - guides/games.md
      - guides/switching.md
      - guides/errors.md
  - Algorithms:
      - algorithms/index.md
      - algorithms/dqn.md
      - algorithms/rainbow.md
      - algorithms/quantile_dqn.md
      - algorithms/bootstrapped_dqn.md
      - algorithms/sac.md
      - algorithms/xqc.md
      - algorithms/mrq.md
      - algorithms/td3.md
      - algorithms/offline.md
      - algorithms/ppo.md
      - algorithms/pqn.md
      - algorithms/qmix.md
      - algorithms/pathwise.md
      - algorithms/planning.md
      - algorithms/pets.md
      - algorithms/tree_search.md
      - algorithms/muzero.md
      - algorithms/alphazero.md
  - Figures:
      - report-card.md
      - benchmarks.md
      - results/scoreboard-cpu.md
      - results/kernels.md
      - results/published.md
      - results/learning-results.md
      - results/identity-tasks.md
  - API reference:
      - reference/index.md
      - reference/presets.md
      - reference/experiments.md
      - reference/reporting.md
      - reference/tuning.md
      - reference/training.md
      - reference/runs.md
      - reference/host.md
      - reference/teams.md
      - reference/curiosity.md
      - reference/files.md
      - reference/agents.md
      - reference/planners.md
      - reference/buffers.md
      - reference/networks.md
      - reference/losses.md
      - reference/envs.md
      - reference/core.md
      - reference/toolkit.md

hooks: [docs/_results.py]

exclude_docs: |
  *.py
  __pycache__/

validation:
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  # Maths is written as GitHub wants it: `$...$` in a line, and a `math` fence for a display.
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.superfences:
      custom_fences:
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format
            kwds: {mode: generic, tag: div}

extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-chtml.min.js

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/reference/_extension.py]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
