// Takes the messages in this port's inboxes into receive WQEs.
#include "fabric.h"

enum { SOLICITED_FLAG = 1 << 1, HAS_GRH = 1 << 28 };

static bool has_receive(const struct receive_queue *queue) {
    return queue->ring && (uint16_t)be32toh(__atomic_load_n(queue->doorbell, __ATOMIC_ACQUIRE)) != queue->consumed;
}

static const char *wqe_being_filled(const struct qp *qp) {
    const struct receive_queue *queue = qp->rest->receives;
    return queue->ring + ((size_t)(qp->rest->filling & (queue->entries - 1)) << queue->wqe_shift);
}

static void take_receive(const struct qp *qp) {
    struct receive_queue *queue = qp->rest->receives;
    qp->rest->filling = queue->is_shared ? queue->next : queue->consumed;
    qp->rest->is_filling = true;
    if (unlikely(settings.log))
        log_wqe("recv", qp, qp->rest->filling, wqe_being_filled(qp), 1 << queue->wqe_shift);
    if (queue->is_shared)
        queue->next = be16toh(((const struct mlx5_wqe_srq_next_seg *)wqe_being_filled(qp))->next_wqe_index);
    queue->consumed++;
}

static void fail_receive(const struct qp *qp, uint8_t syndrome, uint8_t vendor_code) {
    qp->rest->is_filling = false;
    write_error_cqe(qp->rest->receive_cq, qp, MLX5_CQE_RESP_ERR, 0, qp->rest->filling, syndrome, vendor_code);
}

// An SRQ's WQEs belong to no QP, so they stay.
void flush_receives(struct qp *qp) {
    if (qp->rest->is_filling)
        fail_receive(qp, MLX5_CQE_SYNDROME_WR_FLUSH_ERR, 0);
    while (!qp->rest->receives->is_shared && has_receive(qp->rest->receives)) {
        take_receive(qp);
        fail_receive(qp, MLX5_CQE_SYNDROME_WR_FLUSH_ERR, 0);
    }
}

// Returns 0 or an error CQE's syndrome.
static uint8_t place(const struct qp *qp, const struct message *message, uint32_t skipped, bool is_scattered) {
    const struct receive_queue *queue = qp->rest->receives;
    const struct mlx5_wqe_data_seg *segments = (const void *)wqe_being_filled(qp);
    struct buffers to;
    uint32_t count = (1 << queue->wqe_shift) / SEGMENT_BYTES - queue->is_shared;
    if (!find_buffers(segments + queue->is_shared, count, IBV_ACCESS_LOCAL_WRITE, &to))
        return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    if (to.length < (uint64_t)skipped + message->total)
        return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    if (!is_scattered)
        copy_to_buffers(&to, skipped + message->offset, (const char *)(message + 1), message->length);
    return 0;
}

// Returns false if the message must wait, as under RNR retries without a limit. Those behind it wait too.
static bool receive(const struct message *message) {
    struct qp *qp = &qps[message->qp_number % MAX_HANDLES];
    if (qp->number != message->qp_number || qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_RESET)
        return true;
    bool is_datagram = qp->type == IBV_QPT_UD;
    if (!message->offset) {
        if (qp->state == IBV_QPS_INIT || !has_receive(qp->rest->receives))
            return is_datagram;
        take_receive(qp);
    } else if (!qp->rest->is_filling) {
        return true; // The QP was reset after the first fragment.
    }

    struct cq *cq = qp->rest->receive_cq;
    bool is_write = message->cqe_opcode == MLX5_CQE_RESP_WR_IMM;
    uint32_t skipped = is_datagram ? GRH_BYTES : 0;
    uint8_t scatter = qp->rest->scatters_receives && !is_write ? scatter_flag(cq, message->total) : 0;
    bool is_faulty = !message->offset && is_due(&settings.receive_fault);
    uint8_t syndrome = is_faulty  ? settings.receive_fault.syndrome
                       : is_write ? 0
                                  : place(qp, message, skipped, scatter);
    if (syndrome) {
        fail_receive(qp, syndrome, is_faulty ? settings.receive_fault.vendor_code : 0);
        set_state(qp, IBV_QPS_ERR);
        return true;
    }
    if (!is_write && message->offset + message->length < message->total)
        return true;

    // The wire takes no time, so a message arrives at the instant at which its send completes.
    struct mlx5_cqe64 *cqe = begin_cqe(cq, qp, qp->rest->filling, message->stamp);
    qp->rest->is_filling = false;
    cqe->slid = htobe16(settings.roce ? 0 : message->source_lid);
    cqe->flags_rqpn = htobe32(message->source_qp_number | (is_datagram && settings.roce ? HAS_GRH : 0));
    cqe->imm_inval_pkey = message->immediate;
    cqe->byte_cnt = htobe32(skipped + message->total);
    if (scatter)
        memcpy(scatter_area(cqe, scatter), message + 1, message->total);
    cq->has_solicited |= message->is_solicited;
    end_cqe(cq, cqe, message->cqe_opcode, scatter | (message->is_solicited ? SOLICITED_FLAG : 0));
    return true;
}

__attribute__((noinline)) static void empty_inbox(struct inbox *inbox, uint32_t read, uint32_t written) {
    while (read != written) {
        const struct message *message = (const void *)&inbox->bytes[read % INBOX_BYTES];
        if (!receive(message))
            break;
        read += message_bytes(message->length);
    }
    bool has_received = read != atomic_load_explicit(&inbox->read, memory_order_relaxed);
    atomic_store_explicit(&inbox->read, read, memory_order_release);
    if (unlikely(settings.turnaround) && has_received)
        start_turnaround();
}

void receive_messages(void) {
    uint32_t used = atomic_load_explicit(&own_port->inboxes_used, memory_order_relaxed);
    for (struct inbox *inbox = own_port->inboxes; used--; inbox++) {
        uint32_t read = atomic_load_explicit(&inbox->read, memory_order_relaxed);
        uint32_t written = atomic_load_explicit(&inbox->written, memory_order_acquire);
        if (read != written)
            empty_inbox(inbox, read, written);
    }
}
