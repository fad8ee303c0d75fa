site_name: jlogp
site_description: Exact per-token log-probabilities for JAX that never hold the logits
strict: true
use_directory_urls: false  # The built pages then open from a folder as well as from a server.
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]
watch: [jlogp, examples, README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - install.md
  - Guides:
      - api.md
      - rl.md
      - meshes.md
      - lora.md
      - constrained.md
      - training.md
      - accelerators.md
      - tpu.md
      - performance.md
      - migrating.md
  - Reference:
      - jlogp: reference/jlogp.md
      - jlogp.rl: reference/rl.md
      - jlogp.lora: reference/lora.md
      - jlogp.constrained: reference/constrained.md
      - jlogp.training: reference/training.md
      - jlogp.reference: reference/reference.md
  - Project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
  - Examples: []  # docs/site_hooks.py fills this in.

theme:
  name: material
  font: false  # The theme would fetch its fonts from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: public
            heading_level: 1
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            signature_crossrefs: true
            show_source: false
