---
galaxy_info:
  author: ntx
  description: Join provisioned hosts to a Ray cluster
  license: MIT
  min_ansible_version: "2.16"
dependencies:
  - role: ntx_common
