---
# ansible-playbook -i inventory.example.yml provision.yml --check --diff
all:
  vars:
    ntx_model: /srv/models/model.gguf
    ntx_iommu_mode: passthrough
    ntx_reboot_ok: true
    # For fleet.yml
    ntx_fleet_members: [192.0.2.1, 192.0.2.2]
    ntx_fleet_token_file: ~/ntx-fleet-token
  hosts:
    gpu1.example.com:
      ntx_vfio_drives: [SERIAL-OF-A-BLANK-DRIVE]
    gpu2.example.com:
      ntx_vfio_drives: [SERIAL-OF-A-USED-DRIVE]
      ntx_vfio_confirmed_serials: [SERIAL-OF-A-USED-DRIVE]
      ntx_plan_options: {ram: 48G, ctx: 8192}
