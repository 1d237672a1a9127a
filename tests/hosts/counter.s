# A boot sector that counts in the disk's next sector, 18 times a second. It stops for good if the
# disk does not hold what it wrote last: another guest wrote too, or its memory or disk is stale.
        .code16
        xor %ax, %ax
        mov %ax, %ds
        xor %ebx, %ebx
        sti
again:  mov $request, %si
        mov $0x4200, %ax                # Read. The firmware has put the drive in %dl.
        int $0x13
        jc stop
        cmp 0x8000, %ebx
        jne stop
        inc %ebx
        mov %ebx, 0x8000
        mov $0x4300, %ax                # Write
        int $0x13
        hlt
        jnc again
stop:   cli
        hlt
        jmp stop
request:
        .word 16, 1, 0x8000, 0          # Its own size, the sectors, and the buffer
        .quad 1
        .org 510
        .word 0xaa55
