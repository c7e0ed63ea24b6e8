/* Loads the kernel argv[1] with the command line argv[2], and starts it. With a third argument it is a crash kernel. */
#include <fcntl.h>
#include <linux/kexec.h>
#include <linux/reboot.h>
#include <stdio.h>
#include <string.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	long flags = KEXEC_FILE_NO_INITRAMFS | (argc > 3 ? KEXEC_FILE_ON_CRASH : 0);

	if (syscall(SYS_kexec_file_load, open(argv[1], O_RDONLY), -1, strlen(argv[2]) + 1, argv[2], flags) == 0)
		return argc > 3 ? 0 : reboot(LINUX_REBOOT_CMD_KEXEC);
	perror("kexec_file_load");
	return 1;
}
