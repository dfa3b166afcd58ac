// Writes CQEs.
#include "device.h"

enum { CONSUMER_INDEX_MASK = 0xffffff, CONSUMER_INDEX_RECORD = 0 };

struct mlx5_cqe64 *begin_cqe(struct cq *cq, const struct qp *qp, uint16_t counter, __be64 stamp) {
    if (unlikely(settings.check_overrun)) {
        uint32_t consumed = be32toh(cq->doorbell[CONSUMER_INDEX_RECORD]);
        if (((cq->produced - consumed) & CONSUMER_INDEX_MASK) >= cq->entries)
            die("CQ overrun: %u CQEs are written to a ring of %u, and the doorbell record says that %u are read",
                cq->produced, cq->entries, consumed);
    }
    struct mlx5_cqe64 *cqe = (void *)(cq->ring + ((size_t)(cq->produced & (cq->entries - 1)) << cq->cqe_shift));
    memset(cqe, 0, offsetof(struct mlx5_cqe64, timestamp));
    cqe->srqn_uidx = qp->user_index;
    cqe->timestamp = stamp;
    cqe->sop_drop_qpn = htobe32(qp->number);
    cqe->wqe_counter = htobe16(counter);
    return cqe;
}

// Hands the CQE over. `flags` are the bits between its opcode and its owner.
void end_cqe(struct cq *cq, struct mlx5_cqe64 *cqe, uint8_t opcode, uint8_t flags) {
    __atomic_store_n(&cqe->op_own, opcode << 4 | flags | !!(cq->produced++ & cq->entries), __ATOMIC_RELEASE);
    if (unlikely(cq->is_armed))
        raise_event_if_due(cq);
}

// The syndromes take the place of the timestamp's last bytes, so an error CQE has no time.
void write_error_cqe(struct cq *cq, const struct qp *qp, uint8_t opcode, uint8_t wqe_opcode, uint16_t counter,
                     uint8_t syndrome, uint8_t vendor_code) {
    struct mlx5_cqe64 *cqe = begin_cqe(cq, qp, counter, 0);
    cqe->timestamp = htobe64(vendor_code << 8 | syndrome);
    cqe->sop_drop_qpn |= htobe32((uint32_t)wqe_opcode << 24);
    cq->has_solicited = true;
    end_cqe(cq, cqe, opcode, 0);
}

// The flag with which a payload of this length goes into the CQE, or 0 if it does not fit.
uint8_t scatter_flag(const struct cq *cq, uint64_t length) {
    if (length && length <= 32)
        return MLX5_INLINE_SCATTER_32;
    return length && length <= 64 && 1 << cq->cqe_shift == 128 ? MLX5_INLINE_SCATTER_64 : 0;
}

char *scatter_area(struct mlx5_cqe64 *cqe, uint8_t flag) {
    return (char *)(flag == MLX5_INLINE_SCATTER_64 ? cqe - 1 : cqe);
}
