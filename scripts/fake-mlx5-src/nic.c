// Runs the NIC: finds the QPs whose doorbells have rung, and takes in what has arrived.
//
// A doorbell is plain memory here, so the NIC has to look. With few QPs each run looks at all of them. With many that
// would cost more than the messages do, so a run looks at a few idle ones at most, however many there are.
#include "device.h"
#include <sched.h>

enum { FEW_QPS = 8, MISSES_AHEAD = 4 };

_Atomic uint32_t runs_in_polls;
static atomic_flag is_running;
// The QPs that have a send queue, in the order of their creation.
static struct qp *senders[MAX_HANDLES];
static uint32_t sender_count;
// Indexes into `senders`. Programs mostly post to their QPs in turn, so `follower` stays at the last one that had work.
// `sweeper` moves on in every run, so that no QP waits for ever.
static uint32_t follower, sweeper;
static struct qp *rung[MAX_HANDLES + 2];
static struct qp *failed[MAX_HANDLES];
static uint32_t failed_count;

void lock_nic(void) {
    while (atomic_flag_test_and_set_explicit(&is_running, memory_order_acquire))
        sched_yield();
}

void unlock_nic(void) { atomic_flag_clear_explicit(&is_running, memory_order_release); }

static void remove_from(struct qp **list, uint32_t *count, const struct qp *qp) {
    for (uint32_t index = 0; index < *count; index++)
        if (list[index] == qp)
            memmove(&list[index], &list[index + 1], (--*count - index) * sizeof *list);
}

void add_sender(struct qp *qp) {
    senders[sender_count++] = qp;
    qp->send_cq->only_sender = qp->send_cq->senders++ ? NULL : qp;
}

void remove_sender(const struct qp *qp) {
    remove_from(senders, &sender_count, qp);
    qp->send_cq->senders--;
    qp->send_cq->only_sender = NULL;
    follower = sweeper = 0;
}

void set_state(struct qp *qp, uint8_t state) {
    if (state == IBV_QPS_ERR && qp->state != IBV_QPS_ERR)
        failed[failed_count++] = qp;
    if (state != IBV_QPS_ERR && qp->state == IBV_QPS_ERR)
        remove_from(failed, &failed_count, qp);
    qp->state = state;
    qp->takes_long_way = settings.inspects_wqes || state == IBV_QPS_ERR || qp->type != IBV_QPT_RC;
}

// Adds the QP to the list that ends at `*found` if it has WQEs to execute.
static inline bool look_at(struct qp *qp, struct qp ***found) {
    qp->end = be32toh(__atomic_load_n(qp->doorbell, __ATOMIC_ACQUIRE));
    if (qp->end == qp->index)
        return false;
    *(*found)++ = qp;
    return true;
}

static inline struct qp **look_at_all(void) {
    struct qp **found = rung;
    for (uint32_t index = 0; index < sender_count; index++)
        look_at(senders[index], &found);
    return found;
}

static uint32_t after(uint32_t index) { return index + 1 < sender_count ? index + 1 : 0; }

// A QP may be listed twice, which does no harm.
__attribute__((noinline)) static struct qp **look_at_some(const struct cq *polled) {
    struct qp **found = rung;
    uint32_t at = follower;
    for (uint32_t misses = 0, looks = 0; misses < MISSES_AHEAD && looks < sender_count; looks++, at = after(at))
        if (look_at(senders[at], &found))
            follower = at;
        else
            misses++;
    if (found == rung)
        follower = at;
    look_at(senders[sweeper = after(sweeper)], &found);
    if (polled->only_sender)
        look_at(polled->only_sender, &found);
    return found;
}

static inline void run(struct qp **rung_end) {
    if (unlikely(settings.log))
        log_doorbells();
    if (rung_end != rung) {
        // The clock is read after the doorbells, or a WQE from another thread could complete before it was posted.
        __be64 stamp = htobe64(nic_clock());
        for (struct qp **qp = rung; qp < rung_end; qp++)
            execute_wqes(*qp, stamp);
    }
    receive_messages();
    for (uint32_t index = 0; unlikely(index < failed_count); index++)
        flush_receives(failed[index]);
}

// The caller holds the lock.
void run_whole_nic(void) { run(look_at_all()); }

// Does nothing if another thread is running the NIC, so that a poll never waits.
void run_nic(const struct cq *polled) {
    if (atomic_flag_test_and_set_explicit(&is_running, memory_order_acquire))
        return;
    uint32_t runs = atomic_load_explicit(&runs_in_polls, memory_order_relaxed);
    atomic_store_explicit(&runs_in_polls, runs + 1, memory_order_relaxed);
    run(sender_count <= FEW_QPS || settings.log ? look_at_all() : look_at_some(polled));
    unlock_nic();
}
