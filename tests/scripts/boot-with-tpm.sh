#!/bin/sh
# Boots a role's disk from an image's folder, with no network, and prints what its TPM was sent.
rm -rf tpm && mkdir tpm && cd tpm || exit
ln -s "$2/$1.raw" boot.raw
ln -s "$2/firmware.fd" firmware.fd
swtpm socket --tpm2 --tpmstate dir=. --ctrl type=unixio,path=socket --log file=log,level=20 --terminate >/dev/null 2>&1 &
for _ in $(seq 100); do [ -S socket ] || sleep 0.1; done
timeout 300 qemu-system-x86_64 -nodefaults -display none -no-reboot -machine q35 -cpu max -m 1G -bios firmware.fd \
    -drive if=virtio,format=raw,readonly=on,file=boot.raw \
    -chardev socket,id=tpm,path=socket -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm
cat log
