// What the processes share. Each is one port, with a LID of its own and a segment of memory that its peers map.
#pragma once
#include "device.h"

enum { MAX_INBOXES = 64, INBOX_BYTES = 1 << 18, MAX_FRAGMENT = 8192, MESSAGE_ALIGNMENT = 64 };

// A send, a fragment of a long one, or the notice of a write with immediate data. Its payload follows it.
struct message {
    __be64 stamp;
    uint32_t qp_number, source_qp_number;
    uint32_t total, offset, length;
    __be32 immediate;
    uint16_t source_lid;
    uint8_t cqe_opcode;
    bool is_solicited;
};

// The messages from one process to another, in order. A message that starts near the end runs on into the spare bytes.
struct inbox {
    _Alignas(128) _Atomic uint32_t written;
    _Alignas(128) _Atomic uint32_t read;
    _Alignas(128) char bytes[INBOX_BYTES + MAX_FRAGMENT + MESSAGE_ALIGNMENT];
};

struct port {
    _Atomic uint32_t inboxes_used;
    _Atomic uint32_t armed_cqs; // Also the futex on which the port's event thread sleeps.
    // By their handles: each QP's receive CQ, and whether each CQ is armed.
    uint16_t receive_cq_of[MAX_HANDLES];
    _Atomic bool is_armed[MAX_HANDLES];
    _Atomic uint64_t writers[MAX_INBOXES];
    struct inbox inboxes[MAX_INBOXES];
    struct mr mrs[MAX_HANDLES];
};

// Another port, or this one, as a destination.
struct peer {
    struct port *port;
    struct inbox *inbox;
    uint32_t written, read; // `written` runs ahead of the inbox's until it is published, and `read` lags.
    pid_t pid;
    uint16_t lid;
    uint32_t users;
    uint64_t checked_at;
};

extern struct port *own_port;
extern uint16_t own_lid;

static inline uint32_t message_bytes(uint32_t payload) {
    return (sizeof(struct message) + payload + MESSAGE_ALIGNMENT - 1) & -MESSAGE_ALIGNMENT;
}

void join_fabric(void);
struct peer *connect_peer(uint16_t lid);
struct peer *datagram_peer(uint16_t lid);
void release_peer(struct peer *peer);
bool has_exited(struct peer *peer);
struct message *reserve_message(struct peer *peer, uint32_t payload);
void publish_messages(struct peer *peer, uint32_t qp_number);
void wake_event_thread(struct port *port);
