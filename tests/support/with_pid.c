// with_pid PID COMMAND...: runs the command as a child with that pid, which must be free, or with
// any if it is 0. Prints the child's pid first, and ends when the child does.
#define _GNU_SOURCE
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **arguments)
{
    pid_t wanted = atoi(arguments[1]);
    struct clone_args how = {.exit_signal = SIGCHLD};
    if (wanted)
        how.set_tid = (unsigned long)&wanted, how.set_tid_size = 1;
    long pid = syscall(SYS_clone3, &how, sizeof(how));
    if (pid == 0) {
        dprintf(1, "%d\n", getpid());
        execvp(arguments[2], arguments + 2);
    }
    if (pid <= 0) {
        perror("with_pid");
        return 1;
    }
    return wait(NULL) != pid;
}
