// The system calls through which libibverbs reaches the kernel. The device node is /dev/zero, which refuses ioctls, so
// libibverbs sends its commands with write().
#include "fabric.h"
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/mlx5-abi.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

enum { CLOCK_PAGE_COMMAND = 5, CLOCK_INFO_COMMAND = 7 };

volatile __be64 *clock_page;

static int fail(int error) {
    errno = error;
    return -1;
}

static const char *redirect(const char *path) { return strcmp(path, "/dev/infiniband/uverbs0") ? path : "/dev/zero"; }

static int is_device(int fd) {
    struct stat status;
    return fd >= 0 && !syscall(SYS_fstat, fd, &status) && S_ISCHR(status.st_mode) && status.st_rdev == makedev(1, 5);
}

// Each process has a GID of its own, which ends in its LID.
static int open_gid(void) {
    char text[64];
    join_fabric();
    int file = memfd_create("gid", MFD_CLOEXEC);
    int length = sprintf(text, "fe80:0000:0000:0000:0000:0000:0000:%04x\n", own_lid);
    if (file >= 0 && pwrite(file, text, length, 0) != length)
        die("cannot write a GID: %m");
    return file;
}

static int open_in(int folder, const char *path, int flags, va_list rest) {
    int has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    if (strstr(path, "/class/infiniband/mlx5_0/ports/1/gids/0"))
        return open_gid();
    return syscall(SYS_openat, folder, redirect(path), flags, has_mode ? va_arg(rest, int) : 0);
}

EXPORTED int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int fd = open_in(AT_FDCWD, path, flags, rest);
    va_end(rest);
    return fd;
}

EXPORTED int openat(int folder, const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int fd = open_in(folder, path, flags, rest);
    va_end(rest);
    return fd;
}

// On a host with RDMA, libibverbs would otherwise get the real devices from netlink, and never read the fake sysfs.
EXPORTED int socket(int domain, int type, int protocol) {
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
        return fail(EPROTONOSUPPORT);
    return syscall(SYS_socket, domain, type, protocol);
}

EXPORTED int stat(const char *path, struct stat *status) {
    return syscall(SYS_newfstatat, AT_FDCWD, redirect(path), status, 0);
}

// The page from which libmlx5 turns a stamp into wall-clock time.
static void *map_clock_info(size_t length) {
    struct mlx5_ib_clock_info *info = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (info != MAP_FAILED)
        *info = (struct mlx5_ib_clock_info){
            .nsec = now.tv_sec * 1000000000ull + now.tv_nsec, .cycles = nic_clock(), .mult = 1, .mask = INT64_MAX};
    return info;
}

// Maps a page of the device twice: for the library, which may unmap it, and at `*own` for the NIC.
static void *map_twice(int *file, size_t length, void **own) {
    if (!*own) {
        if ((*file = memfd_create("fake-mlx5-page", MFD_CLOEXEC)) < 0 || ftruncate(*file, length))
            return MAP_FAILED;
        if ((*own = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, *file, 0)) == MAP_FAILED)
            die("cannot map a page of the device: %m");
    }
    return mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, *file, 0);
}

static void *map_clock(size_t length) {
    static int file;
    static void *own;
    lock_nic();
    void *page = map_twice(&file, length, &own);
    clock_page = own;
    unlock_nic();
    return page;
}

static void *map_uar(size_t length) {
    if (!settings.log) {
        void *page = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        if (settings.turnaround && page != MAP_FAILED)
            time_doorbells_on(page);
        return page;
    }
    int file = -1;
    void *own = NULL, *page = map_twice(&file, length, &own);
    close(file);
    if (own)
        watch_uar(own);
    return page;
}

EXPORTED void *mmap(void *at, size_t length, int protection, int flags, int fd, off_t offset) {
    if (!is_device(fd))
        return (void *)syscall(SYS_mmap, at, length, protection, flags, fd, offset);
    int command = offset >> 20 & 0xff;
    if (command == CLOCK_INFO_COMMAND)
        return map_clock_info(length);
    return command == CLOCK_PAGE_COMMAND ? map_clock(length) : map_uar(length);
}

EXPORTED int munmap(void *at, size_t length) {
    forget_uar(at);
    return syscall(SYS_munmap, at, length);
}

EXPORTED int open64(const char *, int, ...) __attribute__((alias("open")));
EXPORTED int stat64(const char *path, struct stat64 *status) { return stat(path, (void *)status); }

EXPORTED void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap"), nothrow, leaf));

EXPORTED ssize_t write(int fd, const void *bytes, size_t length) {
    if (!is_device(fd))
        return syscall(SYS_write, fd, bytes, length);
    const struct ib_uverbs_cmd_hdr *header = bytes;
    const struct ib_uverbs_ex_cmd_hdr *more = (const void *)(header + 1);
    int extended = !!(header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED);
    const char *request = extended ? (const char *)(more + 1) : (const char *)more;
    size_t reply_length = extended ? (header->out_words + more->provider_out_words) * 8 : header->out_words * 4;
    static uint64_t unread[64]; // For a command that has no room for a reply.
    void *reply = reply_length ? memset((void *)more->response, 0, reply_length) : unread;
    join_fabric();
    lock_nic();
    int error = run_command(header, extended, request, reply);
    unlock_nic();
    return error ? fail(error) : (ssize_t)length;
}
