# Helm values that have each node's pods share one of its links.
config:
  link:
    # Leave it out for the link of the default route.
    device: lab0
    # What the link can carry. `auto` is 95% of the speed that it reports.
    egress: 45M
    # Any pod may ask for the class `high`. Without this, its namespace has to allow that.
    maxClass: high
