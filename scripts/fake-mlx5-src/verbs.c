// Wraps the verbs that need the NIC. It runs just before a poll, on the caller's core, so that a rate does not depend
// on a second core.
#include "device.h"
#include <dlfcn.h>
#include <pthread.h>

static int (*real_poll)(struct ibv_cq *, int, struct ibv_wc *);
static int (*real_arm)(struct ibv_cq *, int);
static struct ibv_cq_ex *(*real_create)(struct ibv_context *, struct ibv_cq_init_attr_ex *);
static struct ibv_qp *(*real_create_qp)(struct ibv_context *, struct ibv_qp_init_attr_ex *);
static int (*real_clock)(struct ibv_context *, struct ibv_values_ex *);

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc) {
    run_nic(&cqs[cq->handle]);
    return real_poll(cq, count, wc);
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) {
    run_nic(&cqs[cq->handle]);
    return cqs[cq->handle].real_start_poll(cq, attr);
}

static int request_event(struct ibv_cq *cq, int solicited_only) {
    int error = real_arm(cq, solicited_only);
    if (!error)
        arm_cq(&cqs[cq->handle], solicited_only);
    return error;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr) {
    struct ibv_cq_ex *cq = real_create(context, attr);
    if (cq) {
        cqs[cq->handle].real_start_poll = cq->start_poll;
        cq->start_poll = start_poll;
    }
    return cq;
}

static int query_clock(struct ibv_context *context, struct ibv_values_ex *values) {
    // libmlx5 reads the page in two halves, so one thread at a time may set it.
    static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&reading);
    if (clock_page)
        *clock_page = htobe64(nic_clock());
    int error = real_clock(context, values);
    pthread_mutex_unlock(&reading);
    return error;
}

// Does what rdma_create_qp would, since libmlx5 takes no receive WR in the RESET state.
static struct ibv_qp *initialise_if_asked(struct ibv_qp *qp) {
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    bool is_asked = qp && settings.init_qps && (qp->qp_type == IBV_QPT_RC || qp->qp_type == IBV_QPT_UD);
    if (is_asked && (errno = ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PORT)))
        die("cannot move a QP to INIT: %m");
    return qp;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr) {
    return initialise_if_asked(real_create_qp(context, attr));
}

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *(*real)(struct ibv_device *) = dlvsym(RTLD_NEXT, "ibv_open_device", "IBVERBS_1.1");
    struct ibv_context *context = real(device);
    if (!context)
        return NULL;
    struct verbs_context *verbs = verbs_get_ctx(context);
    real_poll = context->ops.poll_cq;
    context->ops.poll_cq = poll_cq;
    real_arm = context->ops.req_notify_cq;
    context->ops.req_notify_cq = request_event;
    real_create = verbs->create_cq_ex;
    verbs->create_cq_ex = create_cq_ex;
    real_create_qp = verbs->create_qp_ex;
    verbs->create_qp_ex = create_qp_ex;
    real_clock = verbs->query_rt_values;
    verbs->query_rt_values = query_clock;
    return context;
}

EXPORTED struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
    struct ibv_qp *(*real)(struct ibv_pd *, struct ibv_qp_init_attr *) =
        dlvsym(RTLD_NEXT, "ibv_create_qp", "IBVERBS_1.1");
    return initialise_if_asked(real(pd, attr));
}
