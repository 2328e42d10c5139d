#!/bin/sh
# Run as root on a node. It makes the network namespace `lab`, which stands for the world outside
# the node, and three cables to it. `ip netns delete lab` removes them all.
set -eu
ip netns add lab

# lab0 leads to another machine.
ip link add lab0 up type veth peer name eth0 netns lab
ip address add 198.18.40.1/24 dev lab0
ip -n lab link set eth0 up
ip -n lab address add 198.18.40.2/24 dev eth0
ip -n lab route add default via 198.18.40.1

# lab1 and lab2 lead to two ports of one switch.
ip -n lab link add switch up type bridge
ip -n lab address add 198.18.41.1/24 dev switch
for number in 1 2; do
    ip link add "lab$number" up type veth peer name "port$number" netns lab
    ip -n lab link set "port$number" up master switch
done
