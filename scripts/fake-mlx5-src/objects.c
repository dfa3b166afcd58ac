// The commands that create, change and destroy CQs, SRQs and QPs.
#include "fabric.h"
#include <rdma/mlx5-abi.h>

struct qp qps[MAX_HANDLES];
struct cq cqs[MAX_HANDLES];
uint32_t highest_qp_handle;
static struct qp_rest qp_rests[MAX_HANDLES];
static struct receive_queue srqs[MAX_HANDLES];

// Sets `handle` to that of a free entry, or to 0. Handles go round, so that a late message finds no new QP.
#define FIND_FREE(handle, table, field)                                                                                \
    do {                                                                                                               \
        static uint32_t last;                                                                                          \
        handle = 0;                                                                                                    \
        for (int tried = 0; !handle && tried < MAX_HANDLES; tried++)                                                   \
            if (!table[++last % MAX_HANDLES].field)                                                                    \
                handle = last % MAX_HANDLES;                                                                           \
    } while (0)

static uint32_t ceiling_log2(uint32_t value) { return value > 1 ? 32 - __builtin_clz(value - 1) : 0; }

int create_cq(const struct ib_uverbs_ex_create_cq *asked, const void *driver, struct ib_uverbs_create_cq_resp *reply) {
    const struct mlx5_ib_create_cq *layout = driver;
    uint32_t handle;
    FIND_FREE(handle, cqs, ring);
    if (!handle)
        return ENOMEM;
    *reply = (struct ib_uverbs_create_cq_resp){.cq_handle = handle, .cqe = asked->cqe};
    cqs[handle] = (struct cq){.ring = (char *)layout->buf_addr + layout->cqe_size - sizeof(struct mlx5_cqe64),
                              .entries = asked->cqe + 1,
                              .cqe_shift = ceiling_log2(layout->cqe_size),
                              .doorbell = (void *)layout->db_addr,
                              .channel = asked->comp_channel,
                              .user_handle = asked->user_handle};
    return 0;
}

void destroy_cq(uint32_t handle, struct ib_uverbs_destroy_cq_resp *reply) {
    reply->comp_events_reported = withdraw_events(&cqs[handle]);
    cqs[handle].ring = NULL;
}

int create_srq(uint32_t receives, uint32_t sges, const void *driver, struct ib_uverbs_create_srq_resp *reply) {
    const struct mlx5_ib_create_srq *layout = driver;
    uint32_t handle;
    FIND_FREE(handle, srqs, ring);
    if (!handle)
        return ENOMEM;
    *reply =
        (struct ib_uverbs_create_srq_resp){.srq_handle = handle, .max_wr = receives, .max_sge = sges, .srqn = handle};
    srqs[handle] = (struct receive_queue){.ring = (char *)layout->buf_addr,
                                          .doorbell = (void *)layout->db_addr,
                                          .entries = 1 << ceiling_log2(receives + 1),
                                          .wqe_shift = ceiling_log2((1 + (sges ? sges : 1)) * SEGMENT_BYTES),
                                          .is_shared = true};
    return 0;
}

void destroy_srq(uint32_t handle) { srqs[handle].ring = NULL; }

static void lay_out_queues(struct qp *qp, const struct ib_uverbs_ex_create_qp *asked,
                           const struct mlx5_ib_create_qp *layout) {
    struct qp_rest *rest = qp->rest;
    volatile __be32 *doorbells = (void *)layout->db_addr;
    qp->user_index = htobe32(layout->uidx);
    rest->receive_cq = &cqs[asked->recv_cq_handle % MAX_HANDLES];
    own_port->receive_cq_of[qp - qps] = rest->receive_cq - cqs;
    if (asked->is_srq)
        rest->receives = &srqs[asked->srq_handle];
    else if (layout->rq_wqe_count)
        rest->own_receives = (struct receive_queue){.ring = (char *)layout->buf_addr,
                                                    .doorbell = &doorbells[MLX5_RCV_DBR],
                                                    .entries = layout->rq_wqe_count,
                                                    .wqe_shift = layout->rq_wqe_shift};
    rest->scatters_receives = settings.scatter && qp->type == IBV_QPT_RC && (layout->flags & MLX5_QP_FLAG_SCATTER_CQE);
    // A response can go into a CQE only if there is sure to be one, or if the program has vouched for that.
    rest->scatters_responses =
        rest->scatters_receives && (asked->sq_sig_all || (layout->flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE));
    if (!layout->sq_wqe_count)
        return;
    qp->ring = (char *)layout->buf_addr + (layout->rq_wqe_count << layout->rq_wqe_shift);
    qp->doorbell = &doorbells[MLX5_SND_DBR];
    qp->blocks = layout->sq_wqe_count;
    qp->send_cq = &cqs[asked->send_cq_handle];
    add_sender(qp);
}

int create_qp(const struct ib_uverbs_ex_create_qp *asked, const void *driver, struct ib_uverbs_create_qp_resp *reply) {
    uint32_t handle;
    FIND_FREE(handle, qps, number);
    if (!handle)
        return ENOMEM;
    if (handle > highest_qp_handle)
        highest_qp_handle = handle;
    // The top byte differs between processes, so that a program that mistakes its own number for its peer's fails.
    uint32_t number = (1 + own_lid % 254) * MAX_HANDLES + handle;
    *reply = (struct ib_uverbs_create_qp_resp){.qp_handle = handle,
                                               .qpn = number,
                                               .max_send_wr = asked->max_send_wr,
                                               .max_recv_wr = asked->max_recv_wr,
                                               .max_send_sge = asked->max_send_sge,
                                               .max_recv_sge = asked->max_recv_sge,
                                               .max_inline_data = asked->max_inline_data};
    struct qp_rest *rest = &qp_rests[handle];
    *rest = (struct qp_rest){.receives = &rest->own_receives, .signals_all = asked->sq_sig_all, .caps = *reply};
    qps[handle] = (struct qp){.number = number, .type = asked->qp_type, .rest = rest};
    set_state(&qps[handle], IBV_QPS_RESET);
    if (asked->qp_type != IBV_QPT_XRC_RECV)
        lay_out_queues(&qps[handle], asked, driver);
    return 0;
}

static void reset_qp(struct qp *qp) {
    release_peer(qp->peer);
    qp->peer = NULL;
    // libmlx5 clears the doorbell records only after the command, and the NIC may run before that.
    if (qp->ring)
        *qp->doorbell = 0;
    if (qp->rest->own_receives.ring)
        *qp->rest->own_receives.doorbell = 0;
    qp->index = qp->end = qp->sent_bytes = qp->rest->own_receives.consumed = 0;
    qp->rest->is_filling = false;
    set_state(qp, IBV_QPS_RESET);
}

// Each attribute that a QP keeps for `query_qp`, with its bit of the mask.
#define ATTRIBUTES(X)                                                                                                  \
    X(IBV_QP_ACCESS_FLAGS, qp_access_flags)                                                                            \
    X(IBV_QP_PKEY_INDEX, pkey_index)                                                                                   \
    X(IBV_QP_PORT, port_num)                                                                                           \
    X(IBV_QP_QKEY, qkey)                                                                                               \
    X(IBV_QP_AV, dest)                                                                                                 \
    X(IBV_QP_PATH_MTU, path_mtu)                                                                                       \
    X(IBV_QP_TIMEOUT, timeout)                                                                                         \
    X(IBV_QP_RETRY_CNT, retry_cnt)                                                                                     \
    X(IBV_QP_RNR_RETRY, rnr_retry)                                                                                     \
    X(IBV_QP_RQ_PSN, rq_psn)                                                                                           \
    X(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic)                                                                          \
    X(IBV_QP_MIN_RNR_TIMER, min_rnr_timer)                                                                             \
    X(IBV_QP_SQ_PSN, sq_psn)                                                                                           \
    X(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic)                                                                   \
    X(IBV_QP_DEST_QPN, dest_qp_num)

int modify_qp(const struct ib_uverbs_modify_qp *asked) {
    struct qp *qp = &qps[asked->qp_handle];
    if (asked->attr_mask & IBV_QP_AV) {
        const struct ib_uverbs_qp_dest *to = &asked->dest;
        if (settings.roce && !to->is_global)
            return EINVAL;
        release_peer(qp->peer);
        qp->peer = connect_peer(settings.roce ? to->dgid[14] << 8 | to->dgid[15] : to->dlid);
    }
#define KEEP(bit, field)                                                                                               \
    if (asked->attr_mask & bit)                                                                                        \
        qp->rest->attributes.field = asked->field;
    ATTRIBUTES(KEEP)
    if ((asked->attr_mask & IBV_QP_STATE) && asked->qp_state == IBV_QPS_RESET)
        reset_qp(qp);
    else if (asked->attr_mask & IBV_QP_STATE)
        set_state(qp, asked->qp_state);
    return 0;
}

void query_qp(uint32_t handle, struct ib_uverbs_query_qp_resp *reply) {
    const struct qp_rest *rest = qps[handle].rest;
#define REPORT(bit, field) reply->field = rest->attributes.field;
    ATTRIBUTES(REPORT)
    reply->qp_state = reply->cur_qp_state = qps[handle].state;
    reply->sq_sig_all = rest->signals_all;
    reply->max_send_wr = rest->caps.max_send_wr;
    reply->max_recv_wr = rest->caps.max_recv_wr;
    reply->max_send_sge = rest->caps.max_send_sge;
    reply->max_recv_sge = rest->caps.max_recv_sge;
    reply->max_inline_data = rest->caps.max_inline_data;
}

void destroy_qp(uint32_t handle) {
    struct qp *qp = &qps[handle];
    reset_qp(qp);
    if (qp->ring)
        remove_sender(qp);
    qp->number = 0;
}
