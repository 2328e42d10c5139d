//! Puts Weir's binary and conflist entry on a node.
