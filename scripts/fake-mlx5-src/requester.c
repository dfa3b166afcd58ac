// Executes the WQEs of a send queue. A send completes once it is in the peer's inbox.
#include "fabric.h"

// What executing a WQE gives, beside 0 and an error CQE's syndrome.
enum { INBOX_FULL = -1 };
enum { SIZE_MASK = 0x3f, QP_NUMBER_MASK = 0xffffff };

static uint8_t opcode_of(const struct mlx5_wqe_ctrl_seg *wqe) { return be32toh(wqe->opmod_idx_opcode); }

static uint32_t segments_of(const struct mlx5_wqe_ctrl_seg *wqe) { return be32toh(wqe->qpn_ds) & SIZE_MASK; }

static uint32_t blocks_of(const struct mlx5_wqe_ctrl_seg *wqe) { return (segments_of(wqe) + 3) / 4; }

// The WQE's buffers, whose segments follow `header_bytes` of others after the control segment.
static bool buffers_of(const struct mlx5_wqe_ctrl_seg *wqe, size_t header_bytes, uint32_t access,
                       struct buffers *found) {
    uint32_t first = 1 + header_bytes / SEGMENT_BYTES;
    return segments_of(wqe) >= first &&
           find_buffers((const struct mlx5_wqe_data_seg *)wqe + first, segments_of(wqe) - first, access, found);
}

// Copies a message to the peer's inbox, going on from where the last attempt stopped.
static int transmit(struct qp *qp, struct peer *peer, const struct message *header, const struct buffers *payload) {
    do {
        uint32_t length = payload ? header->total - qp->sent_bytes : 0;
        length = length < MAX_FRAGMENT ? length : MAX_FRAGMENT;
        struct message *message = reserve_message(peer, length);
        if (!message)
            return has_exited(peer) ? MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR : INBOX_FULL;
        *message = *header;
        message->offset = qp->sent_bytes;
        message->length = length;
        if (payload)
            copy_from_buffers(payload, qp->sent_bytes, (char *)(message + 1), length);
        qp->sent_bytes += length;
    } while (payload && qp->sent_bytes < header->total);
    return 0;
}

static struct message header_for(const struct qp *qp, const struct mlx5_wqe_ctrl_seg *wqe, uint8_t cqe_opcode,
                                 uint32_t total, __be64 stamp) {
    return (struct message){.stamp = stamp,
                            .qp_number = qp->rest->attributes.dest_qp_num,
                            .source_qp_number = qp->number,
                            .total = total,
                            .immediate = cqe_opcode == MLX5_CQE_RESP_SEND ? 0 : wqe->imm,
                            .source_lid = own_lid,
                            .cqe_opcode = cqe_opcode,
                            .is_solicited = wqe->fm_ce_se & MLX5_WQE_CTRL_SOLICITED};
}

static int execute_send(struct qp *qp, const struct mlx5_wqe_ctrl_seg *wqe, __be64 stamp) {
    bool is_datagram = qp->type == IBV_QPT_UD;
    struct buffers payload;
    if (!buffers_of(wqe, is_datagram ? sizeof(struct mlx5_wqe_datagram_seg) : 0, 0, &payload))
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    uint8_t cqe_opcode = opcode_of(wqe) == MLX5_OPCODE_SEND ? MLX5_CQE_RESP_SEND : MLX5_CQE_RESP_SEND_IMM;
    struct message header = header_for(qp, wqe, cqe_opcode, payload.length, stamp);
    if (!is_datagram)
        return qp->peer ? transmit(qp, qp->peer, &header, &payload) : MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;

    if (payload.length > 4096)
        return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    const struct mlx5_wqe_av *address = (const void *)(wqe + 1);
    struct peer *peer =
        datagram_peer(settings.roce ? address->rgid[14] << 8 | address->rgid[15] : be16toh(address->rlid));
    if (!peer)
        return 0;
    header.qp_number = be32toh(address->dqp_dct) & QP_NUMBER_MASK;
    int outcome = transmit(qp, peer, &header, &payload);
    publish_messages(peer, header.qp_number);
    return outcome == INBOX_FULL ? INBOX_FULL : 0;
}

static int execute_write(struct qp *qp, const struct mlx5_wqe_ctrl_seg *wqe, __be64 stamp) {
    bool has_immediate = opcode_of(wqe) == MLX5_OPCODE_RDMA_WRITE_IMM;
    if (!settings.deliver && !has_immediate)
        return 0;
    struct buffers payload;
    if (!buffers_of(wqe, sizeof(struct mlx5_wqe_raddr_seg), 0, &payload))
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    int syndrome = settings.deliver ? write_remote(qp->peer, (const void *)(wqe + 1), &payload) : 0;
    if (syndrome || !has_immediate)
        return syndrome;
    struct message header = header_for(qp, wqe, MLX5_CQE_RESP_WR_IMM, payload.length, stamp);
    return qp->peer ? transmit(qp, qp->peer, &header, NULL) : MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
}

// What a read or an atomic operation puts in its CQE.
struct response {
    uint32_t length;
    uint8_t scatter_flag;
    char bytes[64];
};

static int execute_fetch(const struct qp *qp, const struct mlx5_wqe_ctrl_seg *wqe, struct response *response) {
    bool is_read = opcode_of(wqe) == MLX5_OPCODE_RDMA_READ;
    const struct mlx5_wqe_raddr_seg *remote = (const void *)(wqe + 1);
    struct buffers to;
    if (!buffers_of(wqe, sizeof *remote + (is_read ? 0 : sizeof(struct mlx5_wqe_atomic_seg)), IBV_ACCESS_LOCAL_WRITE,
                    &to))
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    response->length = to.length;
    if (qp->rest->scatters_responses && (wqe->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE))
        response->scatter_flag = scatter_flag(qp->send_cq, to.length);
    if (response->scatter_flag) {
        memset(response->bytes, 0, sizeof response->bytes);
        to.count = 1;
        to.list[0] = (struct buffer){response->bytes, to.length};
    }
    if (!settings.deliver)
        return 0;
    return is_read ? read_remote(qp->peer, remote, &to) : change_remote(qp->peer, remote, opcode_of(wqe), &to);
}

static int execute(struct qp *qp, const struct mlx5_wqe_ctrl_seg *wqe, __be64 stamp, struct response *response) {
    bool is_ours =
        be32toh(wqe->qpn_ds) >> 8 == qp->number && (uint16_t)(be32toh(wqe->opmod_idx_opcode) >> 8) == qp->index;
    if (!is_ours || (qp->type != IBV_QPT_RC && qp->type != IBV_QPT_UD))
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    switch (opcode_of(wqe)) {
    case MLX5_OPCODE_NOP:
        return 0;
    case MLX5_OPCODE_SEND:
    case MLX5_OPCODE_SEND_IMM:
        return execute_send(qp, wqe, stamp);
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM:
        return execute_write(qp, wqe, stamp);
    case MLX5_OPCODE_RDMA_READ:
    case MLX5_OPCODE_ATOMIC_CS:
    case MLX5_OPCODE_ATOMIC_FA:
        return execute_fetch(qp, wqe, response);
    default:
        return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
    }
}

// The next WQE in one piece: in `spare` if it wraps round the ring's end.
static const struct mlx5_wqe_ctrl_seg *next_wqe(const struct qp *qp, char spare[static MAX_WQE_BYTES]) {
    uint32_t first = qp->index & (qp->blocks - 1);
    const struct mlx5_wqe_ctrl_seg *wqe = (const void *)(qp->ring + first * MLX5_SEND_WQE_BB);
    if (unlikely(!blocks_of(wqe) || blocks_of(wqe) > (uint16_t)(qp->end - qp->index)))
        die("QP %#x: the doorbell record is %u, but the WQE at %u has %u blocks", qp->number, qp->end, qp->index,
            blocks_of(wqe));
    if (first + blocks_of(wqe) <= qp->blocks)
        return wqe;
    for (uint32_t block = 0; block < blocks_of(wqe); block++)
        memcpy(spare + block * MLX5_SEND_WQE_BB, qp->ring + ((first + block) & (qp->blocks - 1)) * MLX5_SEND_WQE_BB,
               MLX5_SEND_WQE_BB);
    return (const void *)spare;
}

// Returns false if the WQE must wait for room in the peer's inbox.
static bool execute_next(struct qp *qp, __be64 stamp) {
    _Alignas(SEGMENT_BYTES) char spare[MAX_WQE_BYTES];
    const struct mlx5_wqe_ctrl_seg *wqe = next_wqe(qp, spare);
    struct response response;
    response.length = response.scatter_flag = 0;
    struct fault *fault = &settings.send_fault;
    int syndrome, vendor_code = 0;
    if (qp->state == IBV_QPS_ERR) {
        syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    } else if (is_due(fault)) {
        syndrome = fault->syndrome;
        vendor_code = fault->vendor_code;
    } else if ((syndrome = execute(qp, wqe, stamp, &response)) == INBOX_FULL) {
        fault->seen -= fault->at != 0; // The WQE is counted when it is tried again.
        return false;
    }
    if (unlikely(settings.log))
        log_wqe("send", qp, qp->index, wqe, segments_of(wqe) * SEGMENT_BYTES);
    // Once the CQE is written, another thread may reuse the WQE's blocks.
    uint16_t counter = qp->index;
    qp->index += blocks_of(wqe);
    qp->sent_bytes = 0;
    if (syndrome) {
        write_error_cqe(qp->send_cq, qp, MLX5_CQE_REQ_ERR, opcode_of(wqe), counter, syndrome, vendor_code);
        set_state(qp, IBV_QPS_ERR);
    } else if (wqe->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) {
        struct mlx5_cqe64 *cqe = begin_cqe(qp->send_cq, qp, counter, stamp);
        cqe->sop_drop_qpn |= htobe32((uint32_t)opcode_of(wqe) << 24);
        cqe->byte_cnt = htobe32(response.length);
        if (response.scatter_flag)
            memcpy(scatter_area(cqe, response.scatter_flag), response.bytes, response.length);
        end_cqe(qp->send_cq, cqe, MLX5_CQE_REQ, response.scatter_flag);
    }
    return true;
}

__attribute__((noinline)) static void execute_the_long_way(struct qp *qp, __be64 stamp) {
    uint32_t written = qp->peer ? qp->peer->written : 0;
    while (qp->index != qp->end && execute_next(qp, stamp)) {
    }
    if (qp->peer && qp->peer->written != written)
        publish_messages(qp->peer, qp->rest->attributes.dest_qp_num);
}

// Executes the WQEs up to `qp->end`. Writes and reads that move no data only need their CQEs, and this loop is all that
// the stand-in adds to each of them in a benchmark.
void execute_wqes(struct qp *qp, __be64 stamp) {
    if (!qp->takes_long_way) {
        struct cq *cq = qp->send_cq;
        char *const wqes = qp->ring, *const cqes = cq->ring;
        const uint32_t block_mask = qp->blocks - 1, entries = cq->entries, cqe_shift = cq->cqe_shift;
        const __be32 user_index = qp->user_index, number = htobe32(qp->number);
        const uint16_t end = qp->end;
        uint32_t produced = cq->produced;
        uint16_t index = qp->index;
        while (index != end) {
            const struct mlx5_wqe_ctrl_seg *wqe = (const void *)(wqes + (index & block_mask) * MLX5_SEND_WQE_BB);
            uint8_t opcode = opcode_of(wqe);
            uint32_t segments = segments_of(wqe);
            if (unlikely(opcode != MLX5_OPCODE_RDMA_WRITE && (opcode != MLX5_OPCODE_RDMA_READ || segments != 3)) ||
                unlikely(!segments))
                break;
            if (wqe->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) {
                struct mlx5_cqe64 *cqe = (void *)(cqes + ((size_t)(produced & (entries - 1)) << cqe_shift));
                cqe->srqn_uidx = user_index;
                // A read's length. In a write's CQE the field has no meaning.
                cqe->byte_cnt = ((const struct mlx5_wqe_data_seg *)wqe)[2].byte_count;
                cqe->timestamp = stamp;
                cqe->sop_drop_qpn = number | htobe32((uint32_t)opcode << 24);
                cqe->wqe_counter = htobe16(index);
                __atomic_store_n(&cqe->op_own, MLX5_CQE_REQ << 4 | !!(produced++ & entries), __ATOMIC_RELEASE);
            }
            index += (segments + 3) / 4;
        }
        qp->index = index;
        cq->produced = produced;
        if (unlikely(cq->is_armed))
            raise_event_if_due(cq);
    }
    if (qp->index != qp->end)
        execute_the_long_way(qp, stamp);
}
