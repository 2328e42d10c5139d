//! Weir's namespaces, netlink, wiring and teardown.
