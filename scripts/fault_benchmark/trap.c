// Preloaded into every process of a search. It holds a chosen write halfway, and makes writes fail as a bad disk does.
// trap.py steers it through a file that all processes map.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) static __typeof__(name) *real; if (!real) real = dlsym(RTLD_NEXT, #name)

static struct {
    _Atomic int countdown;  // the write that brings it to 0 is held
    _Atomic int holder;     // the process whose write is held, until this is set to 0
    _Atomic int error;      // with which all writes fail, unless it is 0
    _Atomic int refusals;
    char disk[1024];        // the folder to which all this applies
    char pattern[1024];     // of the paths that count down
    char held_path[PATH_MAX];
} *trap;

__attribute__((constructor)) static void map_trap(void) {
    const char *path = getenv("FAULT_TRAP");
    int fd = path ? open(path, O_RDWR) : -1;
    if (fd < 0) return;
    void *memory = mmap(NULL, sizeof *trap, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory != MAP_FAILED) trap = memory;
    close(fd);
}

enum verdict { PASS, REFUSE, HOLD };

static enum verdict judge(int fd) {
    if (!trap || (trap->countdown <= 0 && !trap->error)) return PASS;
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, trap->disk, strlen(trap->disk))) return PASS;
    int error = trap->error;
    if (error) {
        trap->refusals++;
        errno = error;
        return REFUSE;
    }
    if (fnmatch(trap->pattern, path + strlen(trap->disk), FNM_EXTMATCH) || --trap->countdown) return PASS;
    strcpy(trap->held_path, path);
    return HOLD;
}

static ssize_t held(ssize_t written) {
    int pid = getpid();
    trap->holder = pid;
    while (trap->holder == pid) usleep(2000);
    return written;
}

ssize_t write(int fd, const void *data, size_t size) {
    REAL(write);
    enum verdict verdict = size ? judge(fd) : PASS;
    if (verdict != HOLD) return verdict == PASS ? real(fd, data, size) : -1;
    ssize_t first = held(real(fd, data, (size + 1) / 2));
    if (first < 0 || trap->error) return first;  // a disk that fills up cuts one write short, and refuses the next
    ssize_t second = real(fd, (const char *)data + first, size - first);
    return second < 0 ? first : first + second;
}

// C++ streams, and so torch.save, write with this. Like the two that copy files, its callers expect short counts.
ssize_t writev(int fd, const struct iovec *parts, int count) {
    REAL(writev);
    enum verdict verdict = judge(fd);
    if (verdict != HOLD) return verdict == PASS ? real(fd, parts, count) : -1;
    return held(real(fd, parts, parts[0].iov_len ? 1 : count));
}

ssize_t sendfile64(int fd, int source, off64_t *offset, size_t size) {
    REAL(sendfile64);
    enum verdict verdict = judge(fd);
    if (verdict != HOLD) return verdict == PASS ? real(fd, source, offset, size) : -1;
    return held(real(fd, source, offset, size < 100 ? size : 100));
}

ssize_t copy_file_range(int source, off64_t *from, int fd, off64_t *to, size_t size, unsigned flags) {
    REAL(copy_file_range);
    enum verdict verdict = judge(fd);
    if (verdict != HOLD) return verdict == PASS ? real(source, from, fd, to, size, flags) : -1;
    return held(real(source, from, fd, to, size < 100 ? size : 100, flags));
}

int statvfs64(const char *path, struct statvfs64 *status) {
    REAL(statvfs64);
    int result = real(path, status);
    if (trap && trap->error == ENOSPC && !result) status->f_bfree = status->f_bavail = 0;
    return result;
}
