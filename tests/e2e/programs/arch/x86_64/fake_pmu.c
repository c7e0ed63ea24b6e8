/*
 * A simulated PMU, preloaded into the recorder: Intel PT, BTS and branch stacks behind perf_event_open, and a virtual
 * LBR behind KVM's MSR ioctls. It refuses what Linux 6.12 refuses, in the functions named below, and logs each request
 * to the file `pmu.log`.
 *
 * The guest must have one vCPU, and run the instructions in the file `path`. At each probe hit, what lies between the
 * last hit and this one goes into whatever is recording.
 *
 * The first event of a host-side source is the recorder's check of it. For that the thread is single-stepped, and its
 * indirect calls are recorded, unless there is a file named `blind`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <linux/kvm.h>
#include <linux/perf_event.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <x86intrin.h>

#include "packets.h"

#define REAL(name) ((long (*)(long, ...))dlsym(RTLD_NEXT, name))
#define PROBE_PORT 0xe4
#define PAGE 4096
#define TRAP_FLAG 0x100
#define MAX_STEPPED_CALLS 300
#define MAX_EVENTS 16
#define EVENT_FILE_SIZE (1 << 30)

enum { PT_PMU = 8, BTS_PMU = 9, PT_CONFIG = 0x0f7bfe33, MTC_PERIODS = 0x249 };
enum { DEBUGCTL = 0x1d9, CAPABILITIES = 0x345, SELECT = 0x1c8, TOS = 0x1c9, FROM = 0x680, TO = 0x6c0, LBR_DEPTH = 16 };
/* The format that has flags in FROM and a cycle count in TO. */
#define LBR_FORMAT 6

/*
 * These are the instructions that the guest runs. The kind is 'd' for a direct branch, 'i' for an indirect one, 't' or
 * 'n' for a conditional one that is taken or not, and anything else for an instruction that is no branch.
 */
static struct { uint64_t ip; char kind; } path[1 << 16];
static size_t path_length;

static struct {
	int fd, thread, enabled, type;
	struct perf_event_mmap_page *page;
	uint8_t pending[1 << 16];
	size_t size;
} event = { .fd = -1 };

/* These are the vCPUs of the latest VM and of the one before. A source is tried in a new VM while a held one waits. */
static struct {
	int vm_fd, thread, has_run;
	size_t position;
	uint64_t capabilities, debugctl, select, tos, from[LBR_DEPTH], to[LBR_DEPTH];
} vcpu, earlier;

/* Files for events are made beforehand: the recorder's seccomp filter allows none later. */
static int spare_files[MAX_EVENTS], spares;
static int kvm_fd, hits;
static int steps_next_event;
static FILE *log_file;

static void stepped(int signal, siginfo_t *info, void *context);

__attribute__((constructor)) static void start(void)
{
	FILE *file = fopen("path", "r");

	while (fscanf(file, "%" SCNx64 " %c", &path[path_length].ip, &path[path_length].kind) == 2)
		path_length++;
	steps_next_event = access("blind", F_OK);
	sigaction(SIGTRAP, &(struct sigaction){ .sa_sigaction = stepped, .sa_flags = SA_SIGINFO }, NULL);
	log_file = fopen("pmu.log", "w");
	setlinebuf(log_file);
	for (; spares < MAX_EVENTS; spares++) {
		spare_files[spares] = memfd_create("fake_pmu", MFD_CLOEXEC);
		if (ftruncate(spare_files[spares], EVENT_FILE_SIZE))
			abort();
	}
}

int open64(const char *name, int flags, int mode)
{
	static const char devices[] = "/sys/bus/event_source/devices/";

	/* The test has put files of the same names in the working directory. */
	if (!strncmp(name, devices, strlen(devices)))
		name += strlen(devices);
	return REAL("open64")((long)name, flags, mode);
}

/* This follows Linux's pt_event_valid, bts_event_init and perf_copy_attr. */
static int is_valid(const struct perf_event_attr *attr)
{
	if (attr->type == PT_PMU)
		return !(attr->config & ~PT_CONFIG) && (attr->config & 1 || !(attr->config & 1 << 13)) &&
		       MTC_PERIODS >> (attr->config >> 14 & 15) & 1;
	return attr->type == BTS_PMU || attr->branch_sample_type & ~PERF_SAMPLE_BRANCH_PLM_ALL;
}

static long open_event(const struct perf_event_attr *attr, int thread, int cpu)
{
	fprintf(log_file, "open type=%u config=%#llx sample=%#llx branches=%#llx exclude=%s%s%s disabled=%d cpu=%d\n",
		attr->type, attr->config, attr->sample_type, attr->branch_sample_type, attr->exclude_user ? "u" : "",
		attr->exclude_kernel ? "k" : "", attr->exclude_guest ? "g" : "", attr->disabled, cpu);
	if (event.fd >= 0 || !is_valid(attr)) {
		errno = event.fd >= 0 ? EBUSY : EINVAL;
		return -1;
	}
	if (!spares)
		abort();
	event.fd = spare_files[--spares];
	event.page = mmap(NULL, EVENT_FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, event.fd, 0);
	event.thread = thread;
	event.type = attr->type;
	event.enabled = 0;
	return event.fd;
}

long syscall(long number, ...)
{
	long a[6];
	va_list list;

	va_start(list, number);
	for (int i = 0; i < 6; i++)
		a[i] = va_arg(list, long);
	va_end(list);
	if (number == SYS_perf_event_open)
		return open_event((void *)a[0], a[1], a[2]);
	return REAL("syscall")(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

int close(int fd)
{
	if (fd == event.fd) {
		fprintf(log_file, "close %s\n", event.enabled ? "enabled" : "disabled");
		event.fd = -1;
		event.enabled = 0;
	}
	if (fd == vcpu.vm_fd) {
		vcpu = earlier;
		earlier.vm_fd = 0;
	}
	return REAL("close")(fd);
}

/* The test's runs are too short for a ring to wrap. */
static void put_record(uint32_t type, const uint64_t *words, size_t count)
{
	struct perf_event_header *header = (void *)((char *)event.page + PAGE + event.page->data_head);

	*header = (struct perf_event_header){ .type = type, .size = 8 + 8 * count };
	memcpy(header + 1, words, 8 * count);
	__atomic_add_fetch(&event.page->data_head, header->size, __ATOMIC_RELEASE);
}

/* The hardware's output is reported only once it stops. */
static void disable(uint64_t flags)
{
	size_t size = event.type == PT_PMU ? encoded_size() : event.size;

	if (event.enabled && event.page->aux_size) {
		memcpy((char *)event.page + event.page->aux_offset + event.page->aux_head, event.pending, size);
		put_record(PERF_RECORD_AUX, (uint64_t[]){ event.page->aux_head, size, flags }, 3);
		event.page->aux_head += size;
	}
	event.enabled = 0;
}

static void enable(void)
{
	if (event.enabled)
		return;
	event.enabled = 1;
	event.size = 0;
	start_encoder(event.pending, sizeof(event.pending));
	put_sync(HOST_CODE, 0, __rdtsc());
	if (event.type != PT_PMU && steps_next_event) {
		steps_next_event = 0;
		__writeeflags(__readeflags() | TRAP_FLAG);
	}
}

static void stepped(int signal, siginfo_t *info, void *context)
{
	static const uint8_t *last;
	static int calls;
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
	const uint8_t *opcode = last && (*last & 0xf0) == 0x40 ? last + 1 : last;
	uint64_t sample[] = { 1, (uint64_t)last, registers[REG_RIP], 0 };

	(void)signal, (void)info;
	last = (const uint8_t *)registers[REG_RIP];
	if (!event.enabled || calls == MAX_STEPPED_CALLS) {
		registers[REG_EFL] &= ~TRAP_FLAG;
	} else if (opcode && opcode[0] == 0xff && (opcode[1] >> 3 & 7) == 2) {
		calls++;
		if (event.type == BTS_PMU) {
			memcpy(event.pending + event.size, sample + 1, 24);
			event.size += 24;
		} else {
			put_record(PERF_RECORD_SAMPLE, sample, 4);
		}
	}
}

static uint64_t *lbr_register(uint32_t index)
{
	if (index == SELECT)
		return &vcpu.select;
	if (index == TOS)
		return &vcpu.tos;
	if (index - FROM < LBR_DEPTH)
		return &vcpu.from[index - FROM];
	if (index - TO < LBR_DEPTH)
		return &vcpu.to[index - TO];
	return NULL;
}

/* Returns NULL for an MSR that is left to the real KVM. */
static uint64_t *simulated_msr(uint32_t index)
{
	if (index == CAPABILITIES)
		return &vcpu.capabilities;
	if (index == DEBUGCTL)
		return &vcpu.debugctl;
	return lbr_register(index);
}

/*
 * Returns whether KVM would accept the access.
 * This follows Linux's kvm_set_msr_common, vmx_set_msr and intel_pmu_handle_lbr_msrs_access.
 */
static int access_msr(int fd, unsigned long request, struct kvm_msr_entry *msr)
{
	int writes = request == KVM_SET_MSRS;
	uint64_t *value = simulated_msr(msr->index);

	if (!value) {
		struct { struct kvm_msrs head; struct kvm_msr_entry entry; } one = { { .nmsrs = 1 }, *msr };
		int taken = msr->index - FROM >= 0x80 && REAL("ioctl")(fd, request, &one) == 1;

		*msr = one.entry;
		return taken;
	}
	if (fd == kvm_fd) {
		msr->data = LBR_FORMAT;
		return 1;
	}
	if (writes)
		fprintf(log_file, "wrmsr %#x %#llx\n", msr->index, msr->data);
	if (value == &vcpu.capabilities ? writes && vcpu.has_run : !vcpu.capabilities)
		return 0;
	/* These make KVM claim the hardware for the calling thread. */
	if (lbr_register(msr->index) || (writes && value == &vcpu.debugctl && msr->data & 1)) {
		if (vcpu.thread && vcpu.thread != gettid())
			fprintf(log_file, "wrong thread\n");
		vcpu.thread = gettid();
	}
	if (writes)
		*value = msr->data;
	msr->data = *value;
	return 1;
}

static void record_guest(uint64_t site)
{
	int pt = event.enabled && event.type == PT_PMU && event.thread == gettid();
	size_t position = vcpu.position;

	if (pt)
		put_entry(path[position].ip);
	for (; path[position].ip != site; position++) {
		char kind = path[position].kind;

		if (position >= path_length)
			abort();
		if (pt && (kind == 't' || kind == 'n'))
			put_outcome(kind == 't');
		if (pt && kind == 'i')
			put_ip(ppt_tip, path[position + 1].ip);
		if (vcpu.debugctl & 1 && strchr("dti", kind)) {
			vcpu.tos = (vcpu.tos + 1) % LBR_DEPTH;
			vcpu.from[vcpu.tos] = path[position].ip << 1 >> 1;
			vcpu.to[vcpu.tos] = path[position + 1].ip << 16 >> 16 | 7ULL << 48;
		}
	}
	if (pt)
		put_exit(site);
	/* The VMM emulates the instruction at the site. */
	vcpu.position = position + 1;
}

/* Records one branch, from getpid to getppid, and an unused entry. The third hit fills BTS's buffer, which stops it. */
static void record_host(void)
{
	uint64_t sample[] = { 2, (uint64_t)dlsym(RTLD_NEXT, "getpid") + 1, (uint64_t)dlsym(RTLD_NEXT, "getppid"), 0, 0, 0, 0 };

	if (!event.enabled || event.thread != gettid())
		return;
	if (event.type == PERF_TYPE_HARDWARE)
		put_record(PERF_RECORD_SAMPLE, sample, 7);
	if (event.type == BTS_PMU) {
		memcpy(event.pending + event.size, sample + 1, 48);
		event.size += 48;
		if (++hits == 3)
			disable(PERF_AUX_FLAG_TRUNCATED);
	}
}

static int run(int fd)
{
	int result = REAL("ioctl")(fd, KVM_RUN, 0), error = errno;
	struct kvm_run *state = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0);
	uint64_t rip = state->s.regs.regs.rip;

	if (vcpu.thread && vcpu.thread != gettid())
		fprintf(log_file, "wrong thread\n");
	vcpu.has_run = 1;
	if (!result && state->exit_reason == KVM_EXIT_IO && (state->io.port & ~1) == PROBE_PORT) {
		record_guest((rip ^ state->io.port) & 1 ? rip - 5 : rip);
		record_host();
	}
	munmap(state, PAGE);
	errno = error;
	return result;
}

int ioctl(int fd, unsigned long request, void *argument)
{
	struct kvm_msrs *msrs = argument;
	unsigned taken = 0;

	if (fd == event.fd) {
		if (request == PERF_EVENT_IOC_ENABLE)
			enable();
		else
			disable(0);
		return 0;
	}
	if (request == KVM_RUN)
		return run(fd);
	if (request == KVM_CREATE_VM) {
		earlier = vcpu;
		kvm_fd = fd;
		memset(&vcpu, 0, sizeof(vcpu));
		vcpu.vm_fd = REAL("ioctl")(fd, request, argument);
		return vcpu.vm_fd;
	}
	if (request != KVM_GET_MSRS && request != KVM_SET_MSRS)
		return REAL("ioctl")(fd, request, argument);
	while (taken < msrs->nmsrs && access_msr(fd, request, &msrs->entries[taken]))
		taken++;
	return taken;
}
