---
- name: Join provisioned hosts to one fleet
  hosts: all
  become: true
  gather_facts: false
  roles:
    - ntx_fleet
