---
ntx_fleet_members: []
ntx_fleet_token_file: ""
ntx_fleet_port: 16300
