---
argument_specs:
  main:
    short_description: Join provisioned hosts to a Ray cluster
    options:
      ntx_fleet_members:
        description: The IPv4 address of each host, the head's first. Without it nothing changes.
        type: list
        elements: str
      ntx_fleet_token_file:
        description: A file on the controller with the cluster's secret.
        type: str
      ntx_fleet_port:
        description: The first of the 200 ports that Ray uses.
        type: int
