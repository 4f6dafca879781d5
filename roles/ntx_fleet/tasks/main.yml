---
- name: Install the firewall
  ntx_step:
    step: packages
    options:
      extra: [nftables]
  when: ntx_fleet_members | length > 0

# The token travels as a file, since a module's arguments are logged on the host.
- name: Join the cluster
  ntx_step:
    step: fleet
    options:
      members: "{{ ntx_fleet_members }}"
      token_file: ""
      port: "{{ ntx_fleet_port | int }}"
    upload: "{{ {'token_file': ntx_fleet_token_file} if ntx_fleet_token_file else {} }}"
  when: ntx_fleet_members | length > 0
