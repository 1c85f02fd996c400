#!/bin/bash
# Runs in the root of pinned tools, and builds a bootable disk for each role in ./out.
#
# The firmware measures one EFI program, which holds the kernel, the initrd and the command line.
# The command line holds the root's dm-verity hash, so the measurement covers the root too.
set -euo pipefail
shopt -s nullglob

kernel=$(ls sets/kernel/usr/lib/modules)
modules=usr/lib/modules/$kernel
mv "sets/kernel/$modules/vmlinuz" .
ln -s usr/lib sets/kernel/lib
depmod -b sets/kernel "$kernel"
cp sets/firmware/usr/share/ovmf/OVMF.fd out/firmware.fd

# Links only the BusyBox commands that the guest's scripts use, so there is no getty and no login.
link_commands() {
    for command in "${@:2}"; do ln -s busybox "$1/usr/bin/$command"; done
}

make_initrd() {
    local root=sets/initrd
    mkdir "$root/modules"
    modprobe -d sets/kernel -S "$kernel" --show-depends -a virtio_blk dm-verity erofs |
        awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", ++count, $2 }' |
        while read -r order module; do xz -dc "$module" >"$root/modules/$order.ko"; done
    rm -r "${root:?}"/usr/share "$root"/usr/lib/x86_64-linux-gnu/gconv
    link_commands "$root" cut grep head insmod mount seq sh sleep switch_root umount
    install guest/initrd.sh "$root/init"
    find "$root" -exec touch -hd "@$SOURCE_DATE_EPOCH" {} +
    # The link counts of folders depend on the build's file system, so cpio leaves them out.
    (cd "$root" && find . | sort | cpio --quiet -oH newc --reproducible --ignore-dirnlink) | zstd -q --single-thread >initrd
}

make_root() {
    local root=sets/$1
    rm -rf "$root"/usr/share/{doc,locale,man}
    cp -r sets/kernel/usr/lib/modules "$root/usr/lib"
    link_commands "$root" acpid cat grep ip mount poweroff rm sh sleep sync udhcpc wget
    install umbra "$root/usr/bin/umbra"
    install guest/init.sh "$root/init"
    install guest/dhcp.sh "$root/etc/dhcp.sh"
    install -D guest/power-button.sh "$root/etc/acpi/PWRF/00000080"
    mkdir -p "$root"/{state,sandbox,etc/ssl/certs,var/lib/umbra}
    ln -s /run/resolv.conf "$root/etc/resolv.conf"
    echo '127.0.0.1 localhost' >"$root/etc/hosts"
    case $1 in
    gateway) cat "$root"/usr/share/ca-certificates/mozilla/*.crt >"$root/etc/ssl/certs/ca-certificates.crt" ;;
    dev) install -m 644 sandbox.erofs "$root/sandbox.erofs" && cp sets/gateway/etc/ssl/certs/* "$root/etc/ssl/certs" ;;
    esac
    mkfs.erofs --quiet -b4096 -T"$SOURCE_DATE_EPOCH" --all-time -Uclear "$1.root" "$root"
}

make_disk() {
    local bytes hash line
    bytes=$(stat -c %s "$1.root")
    hash=$(veritysetup format --no-superblock --salt=- --hash-offset="$bytes" --data-blocks=$((bytes / 4096)) \
        "$1.root" "$1.root" | sed -n 's/^Root hash:\s*//p')
    # Keep the kernel quiet: its messages can quote the sandbox, and the host reads the console.
    line="console=ttyS0 loglevel=1 panic=-1 sysctl.kernel.sysrq=0 lockdown=confidentiality"
    ukify build --linux=vmlinuz --initrd=initrd --uname="$kernel" --os-release="ID=umbra" \
        --cmdline="$line umbra_blocks=$((bytes / 4096)) umbra_root=$hash" --output="$1.efi"

    cp "$1.efi" out
    mkfs.fat -C -F16 --invariant "$1.esp" 65536 >/dev/null
    mmd -i "$1.esp" ::EFI ::EFI/BOOT
    mcopy -i "$1.esp" "$1.efi" ::EFI/BOOT/BOOTX64.EFI

    # Clouds need a whole number of GiB. Pad here, because the disk's size is in the measured GPT.
    truncate -s $((($(stat -c %s "$1.root") / 2 ** 20 + 68 + 1023) / 1024))G "out/$1.raw"
    sfdisk --quiet --no-reread --no-tell-kernel "out/$1.raw" <<TABLE
label: gpt
label-id: 756d6272-6100-4000-8000-000000000000
start=1MiB, size=64MiB, type=uefi, uuid=756d6272-6100-4000-8000-000000000001
start=65MiB, type=linux, uuid=756d6272-6100-4000-8000-000000000002, name=umbra-root
TABLE
    dd if="$1.esp" of="out/$1.raw" bs=1M seek=1 conv=notrunc,sparse status=none
    dd if="$1.root" of="out/$1.raw" bs=1M seek=65 conv=notrunc,sparse status=none
}

make_initrd
for role in gateway dev; do
    echo "I: making the $role disk..."
    make_root $role
    make_disk $role
done
