// Makes many different system calls between two calls of getppid, and then passes pointers that no probe can follow.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096L
#define LOCAL_APIC 0xfee00000L
#define CALL(name, ...) syscall(SYS_##name, ##__VA_ARGS__)

static void use_files(void) {
    char buffer[64];
    struct stat status;
    struct iovec parts[] = {{"one ", 4}, {"two\n", 4}};
    CALL(umask, 027);
    CALL(mkdir, "/tmp/d", 0755);
    CALL(mkdir, "/tmp/d", 0700);
    CALL(chdir, "/tmp/d");
    CALL(getcwd, buffer, sizeof buffer);
    CALL(openat, AT_FDCWD, "/etc/x", O_RDONLY | O_CLOEXEC);
    long file = CALL(openat, AT_FDCWD, "a \"file\"", O_RDWR | O_CREAT | O_EXCL, 0644);
    CALL(write, file, "h\xe9llo\t\0\0011\n", 10);
    CALL(write, file, "a buffer that is longer than thirty-two bytes", 45);
    CALL(pwrite64, file, "at", 2, 100);
    CALL(writev, file, parts, 2);
    CALL(lseek, file, 1, SEEK_SET);
    CALL(read, file, buffer, 4);
    CALL(pread64, file, buffer, 8, 100);
    CALL(ftruncate, file, 12345);
    CALL(fstat, file, &status);
    CALL(fchmod, file, 0600);
    CALL(fchown, file, 1, -1);
    CALL(fsync, file);
    CALL(fdatasync, file);
    CALL(flock, file, LOCK_EX | LOCK_NB);
    CALL(dup, file);
    CALL(dup2, file, 20);
    CALL(dup3, file, 21, O_CLOEXEC);
    CALL(close, 20);
    CALL(close, 99);
    CALL(rename, "a \"file\"", "b");
    CALL(renameat2, AT_FDCWD, "b", AT_FDCWD, "c", RENAME_NOREPLACE);
    CALL(link, "c", "d");
    CALL(symlink, "c", "e");
    CALL(readlink, "e", buffer, sizeof buffer);
    CALL(newfstatat, AT_FDCWD, "e", &status, AT_SYMLINK_NOFOLLOW);
    CALL(stat, "absent", &status);
    CALL(access, "c", R_OK | W_OK);
    CALL(faccessat, AT_FDCWD, "c", F_OK);
    CALL(chmod, "c", 0640);
    CALL(chown, "c", 0, 0);
    CALL(truncate, "c", 3);
    CALL(mknodat, AT_FDCWD, "fifo", S_IFIFO | 0600, 0);
    CALL(unlink, "d");
    CALL(mkdirat, AT_FDCWD, "sub", 0777);
    CALL(mount, "none", "sub", "tmpfs", MS_NOSUID | MS_NODEV, "size=1M");
    CALL(mount, "none", "sub", "nonsense", MS_RDONLY, NULL);
    CALL(umount2, "sub", MNT_DETACH);
    CALL(unlinkat, AT_FDCWD, "sub", AT_REMOVEDIR);
    CALL(rmdir, "/tmp/d");
}

static void use_sockets(void) {
    int pair[2];
    struct sockaddr_in internet = {.sin_family = AF_INET, .sin_port = htons(8080)};
    struct sockaddr_un local = {.sun_family = AF_UNIX, .sun_path = "/tmp/absent"};
    long server = CALL(socket, AF_INET, SOCK_STREAM | SOCK_CLOEXEC, IPPROTO_TCP);
    CALL(bind, server, &internet, sizeof internet);
    CALL(listen, server, 5);
    CALL(shutdown, server, SHUT_RDWR);
    CALL(connect, socket(AF_UNIX, SOCK_DGRAM, 0), &local, sizeof local);
    CALL(socketpair, AF_UNIX, SOCK_STREAM, 0, pair);
    CALL(sendto, pair[0], "ping", 4, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
    CALL(pipe2, pair, O_NONBLOCK | O_CLOEXEC);
}

static void use_the_rest(void) {
    struct timespec pause = {0, 1000};
    struct rlimit limit = {100, 200};
    struct utsname names;
    long area = CALL(mmap, NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);
    CALL(mprotect, area, PAGE, PROT_NONE);
    CALL(madvise, area, PAGE, MADV_DONTNEED);
    CALL(munmap, area, 2 * PAGE);
    CALL(kill, getpid(), SIGWINCH);
    CALL(getuid);
    CALL(setuid, 0);
    CALL(sched_yield);
    CALL(nanosleep, &pause, NULL);
    CALL(clock_nanosleep, CLOCK_MONOTONIC, 0, &pause, NULL);
    CALL(clock_getres, CLOCK_REALTIME, &pause);
    CALL(prlimit64, 0, RLIMIT_NOFILE, &limit, NULL);
    CALL(sethostname, "guest", 5);
    CALL(uname, &names);
    CALL(unshare, CLONE_NEWNS | CLONE_FS);
    CALL(eventfd2, 7, EFD_CLOEXEC);
    CALL(epoll_create1, EPOLL_CLOEXEC);
    CALL(timerfd_create, CLOCK_MONOTONIC, TFD_NONBLOCK);
    CALL(memfd_create, "memory", MFD_CLOEXEC);
}

// Each write fails before the kernel looks at its buffer, and its length tells the cases apart.
static void pass_hard_pointers(void) {
    unsigned char is_resident = 1;
    char *pages = mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *device = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, open("/dev/mem", O_RDONLY), LOCAL_APIC);
    memcpy(pages + PAGE - 3, "straddles", 9);
    munmap(pages + 3 * PAGE, PAGE);
    CALL(write, -1, pages + PAGE - 3, 9);
    CALL(write, -1, pages + 2 * PAGE, 10);
    CALL(write, -1, pages + 3 * PAGE, 11);
    CALL(write, -1, device, 12);
    CALL(write, -1, 0x8000000000000000, 13);
    CALL(write, -1, -2L, 14);
    mincore(pages + 2 * PAGE, PAGE, &is_resident);
    printf("device mapped: %d\nuntouched page resident: %d\n", device != MAP_FAILED, is_resident);
}

int main(void) {
    CALL(getppid);
    use_files();
    use_sockets();
    use_the_rest();
    CALL(getppid);
    // strace would fault the pages in, and it does not follow a child.
    if (fork() == 0)
        pass_hard_pointers();
    wait(NULL);
    return 0;
}
