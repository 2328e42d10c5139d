//! Weir's rates, attachment records, node config and agent protocol.
