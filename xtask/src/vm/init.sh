#!/busybox sh
# The virtual machine's first process. It makes the host's files its root, and
# runs the script in the shared folder "control".
set -e
/busybox mkdir -p /bin /host
/busybox --install -s /bin
for module in /*.ko; do insmod "$module"; done
share="-t 9p -o trans=virtio,version=9p2000.L,msize=512000"
mount $share,cache=loose,ro host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t bpf bpf /host/sys/fs/bpf
mount -t devtmpfs dev /host/dev
ln -s /proc/self/fd /host/dev/fd
mount -t tmpfs run /host/run
mkdir /host/run/control /host/run/tmp
mount $share control /host/run/control
exec switch_root /host /bin/sh -c '
    /bin/busybox stty -onlcr
    /bin/sh -e /run/control/script
    echo $? >/run/control/status
    /bin/busybox poweroff -f'
