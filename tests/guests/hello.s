# A UEFI program that writes the file `message` to the first serial port, and stops.

	.text
	.globl start
start:
	lea message(%rip), %rsi
	mov $end - message, %ecx
	mov $0x3f8, %dx
	rep outsb
	cli
1:	hlt
	jmp 1b

message:
	.incbin "message"
end:
