// Preloaded under the real libibverbs and libmlx5, these files stand in for the kernel and a ConnectX.
// `scripts/fake-mlx5` builds them, and lists the settings.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <rdma/ib_user_verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define unlikely(condition) __builtin_expect(!!(condition), 0)

enum { MAX_HANDLES = 1 << 16, MAX_SGES = 64, MAX_WQE_BYTES = 1024, SEGMENT_BYTES = 16, GRH_BYTES = 40 };

// settings.c

// An error CQE in place of the `at`th WQE or arrival. `at` is 0 if there is to be none.
struct fault {
    uint64_t at, seen;
    uint8_t syndrome, vendor_code;
};

struct settings {
    bool roce, lacks_clock_page, init_qps, deliver, scatter, check_overrun;
    // Whether any setting needs to see each WQE, so that plain writes and reads cannot take the short way.
    bool inspects_wqes;
    struct fault send_fault, receive_fault;
    const char *log, *turnaround, *steps;
};
extern struct settings settings;

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);

static inline bool is_due(struct fault *fault) { return unlikely(fault->at) && ++fault->seen == fault->at; }

// The objects. A handle is an index into its table. The NIC's lock guards them all.

struct cq {
    char *ring; // The first CQE's last 64 bytes, which hold its fields.
    uint32_t entries, cqe_shift, produced;
    bool is_armed, wants_solicited, has_solicited;
    volatile __be32 *doorbell;
    // The QP that sends on this CQ, if there is exactly one.
    struct qp *only_sender;
    uint32_t senders, produced_at_arming, events;
    int channel;
    uint64_t user_handle;
    int (*real_start_poll)(struct ibv_cq_ex *, struct ibv_poll_cq_attr *);
};

// A QP's own receive queue, or an SRQ.
struct receive_queue {
    char *ring;
    volatile __be32 *doorbell;
    uint32_t entries, wqe_shift;
    uint16_t consumed;
    uint16_t next; // An SRQ's WQEs are a linked list, and this is its head.
    uint16_t logged;
    bool is_shared;
};

// The part of a QP that each WQE needs, kept to one cache line.
struct qp {
    _Alignas(64) volatile __be32 *doorbell;
    char *ring;
    struct cq *send_cq;
    uint32_t blocks, number;
    __be32 user_index;
    uint16_t index, end; // The next block to execute, and the doorbell record as last read.
    bool takes_long_way;
    uint8_t state, type;
    uint32_t sent_bytes; // Of a send that the peer's inbox had no room for.
    struct peer *peer;
    struct qp_rest *rest;
};

struct qp_rest {
    struct receive_queue own_receives, *receives;
    struct cq *receive_cq;
    bool scatters_receives, scatters_responses, signals_all;
    // The receive WQE that a message is going into. It is taken at the first fragment, since an SRQ has other users.
    bool is_filling;
    uint16_t filling;
    uint16_t logged_end;
    struct ib_uverbs_modify_qp attributes;
    struct ib_uverbs_create_qp_resp caps;
};

struct mr {
    uint64_t start, length, iova;
    uint32_t key, access;
};

extern struct qp qps[MAX_HANDLES];
extern struct cq cqs[MAX_HANDLES];
extern uint32_t highest_qp_handle;

// A run of bytes that a WQE names.
struct buffers {
    uint32_t count;
    uint64_t length;
    struct buffer {
        char *at;
        size_t length;
    } list[MAX_SGES];
};

// kernel.c
extern volatile __be64 *clock_page;

// commands.c and objects.c. The functions that return an int give 0 or an error number.
int run_command(const struct ib_uverbs_cmd_hdr *header, bool extended, const char *request, void *reply);
int create_cq(const struct ib_uverbs_ex_create_cq *asked, const void *driver, struct ib_uverbs_create_cq_resp *reply);
void destroy_cq(uint32_t handle, struct ib_uverbs_destroy_cq_resp *reply);
int create_srq(uint32_t receives, uint32_t sges, const void *driver, struct ib_uverbs_create_srq_resp *reply);
void destroy_srq(uint32_t handle);
int create_qp(const struct ib_uverbs_ex_create_qp *asked, const void *driver, struct ib_uverbs_create_qp_resp *reply);
int modify_qp(const struct ib_uverbs_modify_qp *asked);
void query_qp(uint32_t handle, struct ib_uverbs_query_qp_resp *reply);
void destroy_qp(uint32_t handle);

// memory.c
int register_mr(const struct ib_uverbs_reg_mr *asked, struct ib_uverbs_reg_mr_resp *reply);
void deregister_mr(uint32_t handle);
bool find_buffers(const struct mlx5_wqe_data_seg *segments, uint32_t count, uint32_t access, struct buffers *found);
void copy_from_buffers(const struct buffers *from, uint64_t offset, char *to, size_t length);
void copy_to_buffers(const struct buffers *to, uint64_t offset, const char *from, size_t length);
uint8_t write_remote(const struct peer *peer, const struct mlx5_wqe_raddr_seg *to, const struct buffers *from);
uint8_t read_remote(const struct peer *peer, const struct mlx5_wqe_raddr_seg *from, const struct buffers *to);
uint8_t change_remote(const struct peer *peer, const struct mlx5_wqe_raddr_seg *at, uint8_t opcode,
                      const struct buffers *old_value);

// nic.c
extern _Atomic uint32_t runs_in_polls;
void lock_nic(void);
void unlock_nic(void);
void run_nic(const struct cq *polled);
void run_whole_nic(void);
void add_sender(struct qp *qp);
void remove_sender(const struct qp *qp);
void set_state(struct qp *qp, uint8_t state);

static inline uint64_t nic_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

// requester.c and responder.c
void execute_wqes(struct qp *qp, __be64 stamp);
void receive_messages(void);
void flush_receives(struct qp *qp);

// cq.c
struct mlx5_cqe64 *begin_cqe(struct cq *cq, const struct qp *qp, uint16_t counter, __be64 stamp);
void end_cqe(struct cq *cq, struct mlx5_cqe64 *cqe, uint8_t opcode, uint8_t flags);
void write_error_cqe(struct cq *cq, const struct qp *qp, uint8_t opcode, uint8_t wqe_opcode, uint16_t counter,
                     uint8_t syndrome, uint8_t vendor_code);
uint8_t scatter_flag(const struct cq *cq, uint64_t length);
char *scatter_area(struct mlx5_cqe64 *cqe, uint8_t flag);

// events.c
int create_channel(uint32_t *fd);
void arm_cq(struct cq *cq, bool wants_solicited);
void raise_event_if_due(struct cq *cq);
uint32_t withdraw_events(struct cq *cq);

// steps.c
void start_stepping(void);
void stop_stepping(void);

// turnaround.c
void time_doorbells_on(char *page);
void forget_uar(const char *page);
void start_turnaround(void);

// log.c
void watch_uar(char *page);
void log_doorbells(void);
void log_wqe(const char *queue, const struct qp *qp, uint16_t counter, const void *wqe, size_t length);
