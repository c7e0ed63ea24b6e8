/*
 * The built-in kernel, with one more scenario: the function here that -DVARIANT names. Most of them misbehave.
 * Each says "survived" if it gets to its end.
 */
static void variant(void);
#define FURTHER_SCENARIO { "variant", variant, false },
#include "kernel.c"

#define LARGE_PAGE (2UL << 20)
/* The kernel has this memory mapped, and does not use it. */
#define SPARE ((char *)KERNEL_BASE + (8 << 20))
#define SPARE_SIZE (24UL << 20)
/* A guest can find out where the tracer's rings and trap ports are. */
#define RINGS ((volatile uint64_t *)0xffffffffff800000)
#define FIRST_TRAP_PORT 0xe1

extern uint8_t _stext[], _etext[];

always_inline uint64_t random(void)
{
	static uint64_t state = 0x9e3779b97f4a7c15;

	state ^= state << 13;
	state ^= state >> 7;
	return state ^= state << 17;
}

always_inline void call_on_stack(void (*function)(void), void *top)
{
	asm volatile("xchg %1, %%rsp; call *%0; mov %1, %%rsp" : "+a"(function), "+b"(top) :
		     : "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory", "cc");
}

always_inline uint64_t *table_below(uint64_t entry)
{
	return (uint64_t *)(entry & 0xfffff000);
}

/* Returns the top page table, and flushes the TLB. */
always_inline uint64_t *top_table(void)
{
	uint64_t root;

	asm volatile("mov %%cr3, %0; mov %0, %%cr3" : "=r"(root) : : "memory");
	return table_below(root);
}

/* Maps a physical address at the first large page that the kernel leaves unmapped. */
always_inline volatile char *map(uint64_t physical)
{
	table_below(table_below(top_table()[0])[0])[16] = physical | 0x83;
	top_table();
	return (char *)(16 * LARGE_PAGE);
}

/* Both CPUs make calls, and send each other interrupts and NMIs. */

#define STORM_ROUNDS 400

static volatile unsigned long nmis_sent, storms_over;

void storm_round(void)
{
	int other = !this_cpu(cpu_number);
	unsigned long seen = nmis;

	send_ipi(other, RESCHEDULE_VECTOR);
	/* Only one NMI is in flight at a time, because two could be merged into one. */
	if (__sync_bool_compare_and_swap(&nmis_sent, seen, seen + 1))
		send_ipi(other, IPI_NMI);
	hanoi(4);
	no_tail_call();
}

notrace void run_storm_rounds(void)
{
	for (int round = 0; round < STORM_ROUNDS; round++)
		storm_round();
	irq_disable();
	__atomic_add_fetch(&storms_over, 1, __ATOMIC_SEQ_CST);
	while (this_cpu(cpu_number) || storms_over < 2 || nmis < nmis_sent)
		cpu_relax();
}

notrace void storm(void)
{
	struct task_struct *other = spawn("storm", run_storm_rounds, 1);

	while (other->state != TASK_RUNNING)
		cpu_relax();
	run_storm_rounds();
	report("nmis", nmis);
	report("interrupts", interrupts);
}

/*
 * Counts the returns that go through the thunk, and the registers and flags that a call changes. Those that no caller of
 * `__fentry__` may rely on are counted apart.
 */

#define EACH_REGISTER ".irp register, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15\n\t"

unsigned long thunked, changed, scratched;
void __x86_return_thunk(void), counting_thunk(void), call_and_compare(unsigned long flags);

asm(".section .entry.text\n"
    ".skip 8\n"
    "counting_thunk: pushfq; incq thunked; popfq; ret\n"
    "call_and_compare:\n\t" EACH_REGISTER "push %\\register\n\t.endr\n\t"
    "push %rdi; popfq; pushfq\n\t"
    ".set value, 0\n\t" EACH_REGISTER ".set value, value - 0x1234567; mov $value, %\\register\n\t.endr\n\t"
    "call do_nothing; pushfq; cld\n\t"
    ".set value, 0\n\t" EACH_REGISTER ".set value, value - 0x1234567; cmp $value, %\\register; je 1f\n\t"
    ".ifc \\register, r10; incq scratched; .else; .ifc \\register, r11; incq scratched; .else\n\t"
    ".ifc \\register, rax; incq scratched; .else; incq changed; .endif; .endif; .endif\n"
    "1:\n\t.endr\n\t"
    "pop %rax; pop %rbx; cmp %rax, %rbx; je 1f; incq changed\n"
    "1:\n\t.irp register, r15, r14, r13, r12, r11, r10, r9, r8, rbp, rdi, rsi, rdx, rcx, rbx, rax\n\t"
    "pop %\\register\n\t.endr\n\t"
    "ret\n\t.text");

notrace void faithful(void)
{
	patch_jump((uint8_t *)__x86_return_thunk, counting_thunk);
	thunked = 0;
	/* The status flags, the direction flag and the interrupt flag are all clear in one round and all set in the next. */
	for (int round = 0; round < 100; round++)
		call_and_compare(round & 1 ? 0xed7 : 0x002);
	irq_disable();

	unsigned long count = thunked;

	report("thunked", count);
	report("changed", changed);
	report("scratched", scratched);
}

notrace void many_calls(void)
{
	for (int round = 0; round < 10000; round++)
		do_nothing();
}

notrace void billion_calls(void)
{
	irq_disable();
	for (int round = 0; round < 1000 * 1000 * 1000; round++)
		do_nothing();
}

/* The compiler decides where each of these arguments goes. */

struct pair { long first; int second; };
struct triple { long words[3]; };
struct __attribute__((packed)) unaligned { char first; long second; };
struct huge { long words[20]; };
#define TAKES(...) __attribute__((noipa)) void __VA_ARGS__ { asm volatile(""); }
#pragma GCC diagnostic ignored "-Wunused-parameter"

TAKES(takes_pair(int before, struct pair pair, int after))
TAKES(takes_triple(int before, struct triple triple, int after))
TAKES(takes_unaligned(struct unaligned unaligned, int after))
TAKES(takes_late_pair(int a, int b, int c, int d, int e, struct pair pair, int after, int last))
TAKES(takes_huge(struct huge huge, int after))
TAKES(takes_more(int count, ...))

__attribute__((noipa)) struct triple returns_triple(int only)
{
	return (struct triple){ { only } };
}

notrace void by_value(void)
{
	static struct huge huge;
	static const struct pair pair = { 2, 3 };

	takes_pair(1, pair, 4);
	takes_triple(1, (struct triple){ { 2, 3, 4 } }, 5);
	takes_unaligned((struct unaligned){ 1, 2 }, 3);
	takes_late_pair(5, 6, 7, 8, 9, pair, 10, 11);
	takes_huge(huge, 1);
	takes_more(1, 2);
	returns_triple(7);
}

/* A task is renamed while it runs on the other CPU, by a function that has the name of Linux's. */

static volatile int rename_step;

void __set_task_comm(struct task_struct *task)
{
	task->comm[0] = 'N';
}

notrace void await_rename(void)
{
	do_nothing();
	for (rename_step = 1; rename_step < 2;)
		cpu_relax();
	do_nothing();
	rename_step = 3;
}

notrace void renamed_from_afar(void)
{
	struct task_struct *other = spawn("name", await_rename, 1);

	while (rename_step < 1)
		cpu_relax();
	__set_task_comm(other);
	for (rename_step = 2; rename_step < 3;)
		cpu_relax();
}

/* As in a boot, a task makes calls before its CPU has an interrupt stack. It is then renamed during an interrupt. */

void renaming_handler(void)
{
	__set_task_comm(current);
	no_tail_call();
}

notrace void late_interrupt_stack(void)
{
	void *top = this_cpu(hardirq_stack_ptr);

	irq_disable();
	this_cpu(hardirq_stack_ptr) = 0;
	__set_task_comm(current);
	this_cpu(hardirq_stack_ptr) = top;
	call_on_stack(renaming_handler, top);
	do_nothing();
	irq_enable();
}

/* These task names have characters that are special to a web page, a spreadsheet or a terminal. */

void named_task(void)
{
	hanoi(2);
	no_tail_call();
}

notrace void names(void)
{
	static const char *const all[] = { "</script><b>", "a;b", "=1+1", "q\"u,o'\\", "new\nline", "\033[2J\033]0;x\a", "\xff\xfe" };

	for (size_t i = 0; i < ARRAY_SIZE(all); i++) {
		spawn(all[i], named_task, 0);
		lock_run_queue();
		current->state = TASK_RUNNABLE;
		schedule();
	}
	print("a log line \033[2J\a\r\n");
}

/* The scenarios from here on misbehave. */

notrace void wild_stacks(void)
{
	for (int round = 0; round < 5000; round++)
		call_on_stack(do_nothing, SPARE + 4096 + random() % (SPARE_SIZE - 4096));
	print("survived\r\n");
	call_on_stack(do_nothing, (void *)0xdead000000000000);
}

void endless(void)
{
	static unsigned long depth;

	if (++depth == 5000) {
		print("survived\r\n");
		machine_power_off();
	}
	if (depth)
		endless();
	no_tail_call();
}

notrace void endless_recursion(void)
{
	call_on_stack(endless, SPARE + SPARE_SIZE);
}

/* Shows the tracer more tasks than it has room for, none of which exits. */
notrace void countless_tasks(void)
{
	struct task_struct *self = current, *task = (struct task_struct *)SPARE;

	for (int count = 0; count < 70000; count++, task++) {
		task->stack = self->stack;
		task->pid = count;
		current = task;
		do_nothing();
	}
	current = self;
}

/* Makes a page table that maps itself, a task inside that, and disk requests whose descriptor chains are circular. */
notrace void loops(void)
{
	struct task_struct *self = current;
	struct { uint64_t address; uint32_t length; uint16_t flags, next; } *parts = (void *)SPARE;
	volatile uint16_t *available = (uint16_t *)(parts + 128), *used = (uint16_t *)(SPARE + 4096);

	top_table()[256] = (uint64_t)top_table() | 3;
	current = (struct task_struct *)0xffff804020100000;
	hanoi(3);
	current = self;

	asm volatile("outl %0, %w1" : : "a"((uint32_t)((uint64_t)SPARE - KERNEL_BASE) >> 12), "d"(0xc008));
	for (int round = 1; round <= 200; round++) {
		for (int i = 0; i < 4; i++) {
			parts[i].address = round & 1 ? 12 << 20 : random() % (1UL << 33);
			parts[i].length = round & 2 ? 512 : random();
			parts[i].flags = 1 | (round & 4 ? random() & 6 : 0);
			parts[i].next = (i + 1) % 4;
		}
		available[1] = round;
		asm volatile("outw %w0, %w1" : : "a"(0), "d"(0xc010) : "memory");
		/* The VMM answers on another thread. */
		while (used[1] != round)
			cpu_relax();
	}
	report("answered", used[1]);
}

/* First writes the text back as it reads, probes included, and then writes random bytes into it. */
notrace void text_writes(void)
{
	hanoi(1);
	lib_copy(SPARE, _stext, _etext - _stext);
	for (long i = 0; i < _etext - _stext; i++)
		((volatile uint8_t *)_stext)[i] = SPARE[i];
	print("survived\r\n");
	hanoi(3);
	for (;;) {
		((volatile uint8_t *)_stext)[random() % (_etext - _stext)] = random();
		hanoi(1);
	}
}

notrace void random_io(void)
{
	irq_disable();
	for (int round = 0; round < 5000; round++) {
		static const uint16_t bases[] = { 0, 0x3f8, 0xcf8, 0xc000 };
		uint16_t port = round & 1 ? random() : bases[random() % 4] + random() % 256;
		uint32_t value = random();

		/* The low ports are KVM's interrupt controllers and timer, and the other two would end the run. */
		if (port < 0xc0 || port == 0xcf9 || port == 0x604)
			continue;
		asm volatile("outb %b0, %w1; outl %0, %w1; inw %w1, %w0; inl %w1, %0" : "+a"(value) : "d"(port) : "memory");
	}
	/* These addresses are the end of RAM, the trampolines, the rings, and a place with nothing in it. */
	for (int round = 0; round < 400; round++) {
		static const uint64_t pages[] = { 0x20000000, 0xd0000000, 0xd0600000, 0xe0000000 };
		volatile uint64_t *word = (uint64_t *)(map(pages[round % 4]) + random() % (LARGE_PAGE - 8));

		*word = *word + random();
	}
	outb(0x3fb, 3);
	outb(0x3fc, 0);
	hanoi(3);
}

notrace void forged_traps(void)
{
	hanoi(1);
	for (int round = 0; round < 4000; round++)
		asm volatile("outb %b0, %w1" : : "a"(random()), "d"(FIRST_TRAP_PORT + round % 6) : "memory");
	hanoi(3);
	print("survived\r\n");
	/* Jump into the middle of a probe, and then into the padding that may hold one. */
	((void (*)(void))(mcount_site_of(do_nothing) + 3))();
	for (uint8_t *byte = _stext;; byte++)
		if ((*(volatile uint16_t *)byte & 0xf8ff) == 0xe0e6)
			((void (*)(void))byte)();
}

notrace void ring_writes(void)
{
	for (int round = 0; round < 300; round++) {
		hanoi(2);
		/* Overwrite the ring's positions, which are at its start, or else the records near them. */
		RINGS[round % 50 == 49 ? random() % 2 * 8 : 512 + random() % (round * 128 + 128)] = random() >> random() % 64;
	}
}

static notrace void variant(void)
{
	VARIANT();
	print("survived\r\n");
}
