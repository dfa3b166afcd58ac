// Completion channels. A program that sleeps on one does not poll, so a thread runs the NIC while any CQ is armed.
#include "fabric.h"
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>

// A peer's message wakes the thread. A doorbell cannot, so the thread also looks this often.
enum { TICK_NS = 1000000 };
// While another thread polls this often in a tick, the NIC is left to it, and a benchmark has no second core's help.
enum { BUSY_POLLS = 200, BUSY_TICK_NS = 20000000 };
enum { ARM_RECORD = 1, CONSUMER_INDEX_MASK = 0xffffff };

// A channel is a pipe that is open for both reading and writing, so that closing its one descriptor frees it.
int create_channel(uint32_t *fd) {
    int ends[2];
    char path[32];
    if (pipe2(ends, O_CLOEXEC))
        return errno;
    snprintf(path, sizeof path, "/proc/self/fd/%d", ends[0]);
    int both = open(path, O_RDWR | O_CLOEXEC), error = both < 0 ? errno : 0;
    close(ends[0]);
    close(ends[1]);
    *fd = both;
    return error;
}

// Programs do not use pwritev2 for this, so a trace of system calls can tell the stand-in's from theirs.
static void write_event(int channel, uint64_t user_handle) {
    struct ib_uverbs_comp_event_desc event = {user_handle};
    if (pwritev2(channel, &(struct iovec){&event, sizeof event}, 1, -1, 0) != sizeof event)
        die("cannot write to a completion channel: %m");
}

static void disarm(struct cq *cq) {
    own_port->armed_cqs -= cq->is_armed;
    own_port->is_armed[cq - cqs] = cq->is_armed = false;
}

void raise_event_if_due(struct cq *cq) {
    if (cq->wants_solicited ? !cq->has_solicited : !((cq->produced - cq->produced_at_arming) & CONSUMER_INDEX_MASK))
        return;
    disarm(cq);
    cq->events++;
    write_event(cq->channel, cq->user_handle);
}

static void *run_while_armed(void *unused) {
    for (bool is_polled = false;;) {
        uint32_t armed = own_port->armed_cqs, runs = runs_in_polls;
        struct timespec tick = {.tv_nsec = is_polled ? BUSY_TICK_NS : TICK_NS};
        long outcome = syscall(SYS_futex, &own_port->armed_cqs, FUTEX_WAIT, armed, armed ? &tick : NULL, NULL, 0);
        is_polled = outcome && errno == ETIMEDOUT && runs_in_polls - runs >= BUSY_POLLS;
        if (is_polled)
            continue;
        lock_nic();
        run_whole_nic();
        unlock_nic();
    }
    return unused;
}

static void start_event_thread(void) {
    // The program's signals must go to its own threads.
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if ((errno = pthread_create(&thread, NULL, run_while_armed, NULL)))
        die("cannot start the event thread: %m");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setname_np(thread, "fake-mlx5");
}

// As on the hardware, CQEs beyond the consumer index in the arming's doorbell record raise the event at once.
void arm_cq(struct cq *cq, bool wants_solicited) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (cq->channel < 0)
        return;
    pthread_once(&once, start_event_thread);
    lock_nic();
    bool was_idle = !own_port->armed_cqs;
    own_port->armed_cqs += !cq->is_armed;
    own_port->is_armed[cq - cqs] = cq->is_armed = true;
    cq->wants_solicited = wants_solicited;
    cq->has_solicited = false;
    cq->produced_at_arming = be32toh(cq->doorbell[ARM_RECORD]);
    raise_event_if_due(cq);
    run_whole_nic();
    unlock_nic();
    if (was_idle && own_port->armed_cqs)
        wake_event_thread(own_port);
}

// Takes a destroyed CQ's unread events out of its channel, and returns how many the program has read.
uint32_t withdraw_events(struct cq *cq) {
    int unread = 0;
    disarm(cq);
    if (cq->channel >= 0)
        ioctl(cq->channel, FIONREAD, &unread);
    for (uint64_t handle; unread > 0 && read(cq->channel, &handle, sizeof handle) > 0; unread -= sizeof handle)
        if (handle == cq->user_handle)
            cq->events--;
        else
            write_event(cq->channel, handle);
    return cq->events;
}
