site_name: ddbias-llm
site_dir: dist/manual
use_directory_urls: false  # The built site also opens from the disk.
hooks: [docs/hooks.py]
watch: [README.md, ddbias_llm]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host. Pygments colours the code in its place.
  navigation_depth: 3
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^(passes|prompt_settings|result_columns|run_in_numbers|check_model|without_warnings)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

not_in_nav: |
  /benchmarks/results/
  /data_cards/

nav:
  - README.md
  - docs/quickstart.md
  - Correct a model:
      - docs/correcting.md
      - docs/classes.md
      - docs/models.md
      - docs/servers.md
      - docs/heads.md
      - docs/proxies.md
      - docs/fine-tuning.md
  - Put it to work:
      - docs/files.md
      - docs/clusters.md
      - docs/serving.md
      - docs/settings.md
  - Audit a judge:
      - docs/audit.md
      - docs/labelling.md
      - docs/importing.md
      - docs/deciding.md
      - docs/scorecard.md
      - docs/class-audit.md
      - docs/criteria.md
      - docs/arenas.md
      - docs/raters.md
  - Concepts:
      - docs/method.md
      - docs/audit-method.md
      - docs/benchmarks.md
      - docs/paper.md
  - Reference:
      - docs/reference/estimators.md
      - docs/reference/audits.md
      - docs/reference/commands.md
      - docs/reference/synthetic.md
      - docs/reference/replies.md
      - docs/reference/formats.md
      - docs/reference/glossary.md
  - The project:
      - docs/development.md
      - CHANGELOG.md
