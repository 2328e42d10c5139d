# Weir's node config. The agent reloads it when it changes.
version: 1

#mode: observe
#limits:
#  default: {egress: 1G}
#  max: {egress: 5G, ingress: 5G}
