apiVersion: v2
name: weir
description: Pod bandwidth limits, traffic counters and link failover in eBPF, behind any CNI
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [cni, ebpf, bandwidth, bonding]
