/* The entry points, for the boot loader, a start-up IPI, an interrupt and a context switch. Each goes on into C. */
#include "layout.h"

#define PHYS(symbol) ((symbol) - KERNEL_BASE)
#define FUNCTION(name) .globl name; .type name, @function; name:

	.section .entry.text, "ax"

/* Linux's 64-bit boot protocol enters here in long mode, with an identity map and with boot_params in %rsi. */
FUNCTION(startup_64)
	movl $PHYS(init_top_pgt), %eax
	movq %rax, %cr3
	movq $secondary_startup_64, %rax
	jmp *%rax

/* Every CPU comes this way, one at a time. */
FUNCTION(secondary_startup_64)
	lgdt gdt_pointer
	movl $KERNEL_DS, %eax
	movl %eax, %ds
	movl %eax, %es
	movl %eax, %ss
	movq initial_stack, %rsp
	movl $0xc0000080, %ecx		/* MSR_EFER */
	rdmsr
	orl $0x800, %eax		/* NXE */
	wrmsr
	movl $0xc0000101, %ecx		/* MSR_GS_BASE */
	movl initial_gs, %eax
	xorl %edx, %edx
	wrmsr
	movq %rsi, %rdi
	xorl %ebp, %ebp
	pushq $KERNEL_CS
	pushq $1f
	lretq
1:	call start_cpu
	ud2

/* The CPU pushes five words and these are nine more, so the stack is aligned for C. */
.macro interrupt name, handler, argument
FUNCTION(\name)
	.irp register, rdi, rsi, rax, rcx, rdx, r8, r9, r10, r11
	pushq %\register
	.endr
	movl $\argument, %edi
	call \handler
	jmp interrupt_return
.endm

	interrupt asm_timer_interrupt, common_interrupt, TIMER_VECTOR
	interrupt asm_reschedule_interrupt, common_interrupt, RESCHEDULE_VECTOR
	interrupt asm_disk_interrupt, common_interrupt, DISK_VECTOR
	interrupt asm_exc_nmi, exc_nmi, NMI_VECTOR

FUNCTION(interrupt_return)
	.irp register, r11, r10, r9, r8, rdx, rcx, rax, rsi, rdi
	popq %\register
	.endr
FUNCTION(asm_spurious_interrupt)
	iretq

FUNCTION(asm_exception)
	movq $unexpected_exception, %rdi
	call panic

/* The arguments are the previous task and the next. A task's saved stack pointer is its first field. */
FUNCTION(__switch_to_asm)
	.irp register, rbp, rbx, r12, r13, r14, r15
	pushq %\register
	.endr
	movq %rsp, (%rdi)
	movq (%rsi), %rsp
	.irp register, r15, r14, r13, r12, rbx, rbp
	popq %\register
	.endr
	jmp __switch_to

/* A new task's first __switch_to returns here, with its function in %rbx. */
FUNCTION(ret_from_fork)
	movq %rax, %rdi
	call schedule_tail
	call *%rbx
	call do_exit

/* The compiler refers to these under -pg, with and without -mfentry, and under -mfunction-return=thunk-extern. */
FUNCTION(__fentry__)
	ret
FUNCTION(mcount)
	ret
FUNCTION(__x86_return_thunk)
	ret

	.section .rodata
unexpected_exception:
	.asciz "unexpected exception"

/* This code is copied to TRAMPOLINE. It goes from real mode straight to long mode. */
#define AT_TRAMPOLINE(label) ((label) - trampoline_start + TRAMPOLINE)
	.globl trampoline_start, trampoline_end
	.code16
trampoline_start:
	lgdtl %cs:3f - trampoline_start
	movl $0x20, %eax		/* CR4.PAE */
	movl %eax, %cr4
	movl $PHYS(init_top_pgt), %eax
	movl %eax, %cr3
	movl $0xc0000080, %ecx		/* MSR_EFER */
	movl $0x100, %eax		/* LME */
	xorl %edx, %edx
	wrmsr
	movl $0x80000011, %eax		/* CR0.PG, ET and PE */
	movl %eax, %cr0
	ljmpl $KERNEL_CS, $AT_TRAMPOLINE(2f)
	.code64
2:	movq $secondary_startup_64, %rax
	jmp *%rax
3:	.word FIRST_TSS - 1
	.long PHYS(gdt)
trampoline_end:

	.data
	.globl gdt
	.balign 16
gdt:	.quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff
	.fill 2 * MAX_CPUS, 8, 0
gdt_pointer:
	.word gdt_pointer - gdt - 1
	.quad gdt

/* These map the first 32 MiB at their own address and at KERNEL_BASE. As in Linux, the last gigabyte has a table. */
	.balign 4096
init_top_pgt:
	.quad PHYS(gigabytes) + 3
	.fill 510, 8, 0
	.quad PHYS(gigabytes) + 3
gigabytes:
	.quad PHYS(large_pages) + 3
	.fill 509, 8, 0
	.quad PHYS(large_pages) + 3, PHYS(last_gigabyte) + 3
last_gigabyte:
	.fill 512, 8, 0
large_pages:
	.set page, 0
	.rept 16
	.quad (page << 21) + 0x83
	.set page, page + 1
	.endr
	.balign 4096, 0
