// Gives this process a LID, finds the others by theirs, and carries messages to them.
//
// A process owns a LID while it holds a lock on that LID's entry in one file, so a killed process leaves nothing
// behind. The entry has the ID of the owner's System V segment, which Linux removes when its last user has gone.
#include "fabric.h"
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { MAX_LID = 0xbfff, PAGE_BYTES = 4096, LIVENESS_PERIOD_NS = 100000000 };

struct port *own_port;
uint16_t own_lid;
static int lid_file;
static struct peer *peers[MAX_LID + 1];

static struct flock entry_of(uint16_t lid) {
    return (struct flock){.l_type = F_WRLCK, .l_start = lid * sizeof(int), .l_len = sizeof(int)};
}

// 0 if no process has the LID.
static pid_t owner_of(uint16_t lid) {
    struct flock entry = entry_of(lid);
    if (lid == own_lid)
        return getpid();
    return fcntl(lid_file, F_GETLK, &entry) || entry.l_type == F_UNLCK ? 0 : entry.l_pid;
}

// NULL if the segment has gone.
static struct port *map_port(int segment) {
    void *port = shmat(segment, NULL, 0);
    return port == (void *)-1 ? NULL : port;
}

static void claim_lid(void) {
    const char *path = getenv("FAKE_MLX5_LID_FILE");
    if (!path || (lid_file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600)) < 0)
        die("cannot open the file of LIDs that scripts/fake-mlx5 names: %m");
    int own_segment = shmget(IPC_PRIVATE, sizeof *own_port, SHM_NORESERVE | 0600);
    own_port = map_port(own_segment);
    if (shmctl(own_segment, IPC_RMID, NULL) || !own_port)
        die("cannot create a port's shared memory: %m");
    // Starting from the process ID keeps a LID from being used again soon.
    for (int tried = 0; !own_lid; tried++) {
        uint16_t lid = 1 + (getpid() + tried) % MAX_LID;
        struct flock entry = entry_of(lid);
        if (tried == MAX_LID)
            die("cannot lock a LID in %s: %m", path);
        if (!fcntl(lid_file, F_SETLK, &entry))
            own_lid = lid;
    }
    if (pwrite(lid_file, &own_segment, sizeof(int), entry_of(own_lid).l_start) != sizeof(int))
        die("cannot write %s: %m", path);
    // Under Yama, only a process's ancestors may otherwise write to its memory.
    if (settings.deliver)
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

void join_fabric(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, claim_lid);
}

// Maps these pages now, so that the stand-in causes no page faults in a program's loop.
static void touch(void *start, size_t length) {
    for (size_t at = 0; at < length; at += PAGE_BYTES)
        __atomic_fetch_or((char *)start + at, 0, __ATOMIC_RELAXED);
    __atomic_fetch_or((char *)start + length - 1, 0, __ATOMIC_RELAXED);
}

// Takes the inbox that this process had before, or the first whose writer has exited.
static struct inbox *claim_inbox(struct port *port) {
    uint64_t own = (uint64_t)getpid() << 16 | own_lid;
    for (uint32_t index = 0; index < MAX_INBOXES; index++)
        if (port->writers[index] == own)
            return &port->inboxes[index];
    for (uint32_t index = 0; index < MAX_INBOXES; index++) {
        uint64_t writer = port->writers[index];
        if ((writer && owner_of(writer & UINT16_MAX) == (pid_t)(writer >> 16)) ||
            !atomic_compare_exchange_strong(&port->writers[index], &writer, own))
            continue;
        for (uint32_t used = port->inboxes_used; used <= index;)
            atomic_compare_exchange_strong(&port->inboxes_used, &used, index + 1);
        return &port->inboxes[index];
    }
    die("more than %d processes send to one port", MAX_INBOXES);
}

static struct peer *open_peer(uint16_t lid, pid_t pid) {
    int segment;
    struct port *port;
    if (pread(lid_file, &segment, sizeof(int), entry_of(lid).l_start) != sizeof(int) || !(port = map_port(segment)))
        return NULL;
    struct peer *peer = malloc(sizeof *peer);
    if (!peer)
        die("out of memory");
    struct inbox *inbox = claim_inbox(port);
    *peer = (struct peer){
        .port = port, .inbox = inbox, .written = inbox->written, .read = inbox->read, .pid = pid, .lid = lid};
    touch(inbox, sizeof *inbox);
    touch(port, offsetof(struct port, inboxes));
    // The peer has taken one of these for its answers, or will take the next.
    for (uint32_t index = 0; index <= own_port->inboxes_used && index < MAX_INBOXES; index++)
        touch(&own_port->inboxes[index], sizeof *inbox);
    return peer;
}

// NULL if no process has the LID. Otherwise `release_peer` must follow.
struct peer *connect_peer(uint16_t lid) {
    pid_t pid = lid && lid <= MAX_LID ? owner_of(lid) : 0;
    if (!pid)
        return NULL;
    if (!peers[lid] || peers[lid]->pid != pid)
        peers[lid] = open_peer(lid, pid);
    if (peers[lid])
        peers[lid]->users++;
    return peers[lid];
}

// A datagram has no connection whose end would release its peer, so that stays mapped.
struct peer *datagram_peer(uint16_t lid) {
    return lid <= MAX_LID && peers[lid] ? peers[lid] : connect_peer(lid);
}

void release_peer(struct peer *peer) {
    if (!peer || --peer->users)
        return;
    if (peers[peer->lid] == peer)
        peers[peer->lid] = NULL;
    shmdt(peer->port);
    free(peer);
}

// Asks the kernel only once a peer's inbox has been full for a while, so that a slow receiver costs no system calls.
bool has_exited(struct peer *peer) {
    uint64_t now = nic_clock();
    if (!peer->checked_at)
        peer->checked_at = now;
    if (now - peer->checked_at < LIVENESS_PERIOD_NS)
        return false;
    if (owner_of(peer->lid) != peer->pid)
        return true;
    peer->checked_at = now;
    return false;
}

// NULL if the inbox is full.
struct message *reserve_message(struct peer *peer, uint32_t payload) {
    uint32_t end = peer->written + message_bytes(payload);
    if (end - peer->read > INBOX_BYTES) {
        peer->read = atomic_load_explicit(&peer->inbox->read, memory_order_acquire);
        if (end - peer->read > INBOX_BYTES)
            return NULL;
        peer->checked_at = 0;
    }
    struct message *message = (void *)&peer->inbox->bytes[peer->written % INBOX_BYTES];
    peer->written = end;
    return message;
}

void wake_event_thread(struct port *port) { syscall(SYS_futex, &port->armed_cqs, FUTEX_WAKE, 1, NULL, NULL, 0); }

// There is no fence between the store and the load: the event thread's timeout makes up for a missed wake-up.
void publish_messages(struct peer *peer, uint32_t qp_number) {
    atomic_store_explicit(&peer->inbox->written, peer->written, memory_order_release);
    uint16_t cq = peer->port->receive_cq_of[qp_number % MAX_HANDLES];
    if (unlikely(atomic_load_explicit(&peer->port->is_armed[cq], memory_order_relaxed)))
        wake_event_thread(peer->port);
}
