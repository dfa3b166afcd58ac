// Answers the kernel's commands. The firmware's limits are typical values, not measured ones.
#include "fabric.h"
#include <rdma/mlx5-abi.h>
#include <sys/eventfd.h>

enum { CLOCK_KHZ = 1000000, MAX_WR = 32768, MAX_CQE = (1 << 22) - 1, MAX_TAGS = 127, COMP_VECTORS = 63 };

static void describe_context(struct ib_uverbs_get_context_resp *core) {
    *core = (struct ib_uverbs_get_context_resp){.async_fd = eventfd(0, EFD_CLOEXEC), .num_comp_vectors = COMP_VECTORS};
    *(struct mlx5_ib_alloc_ucontext_resp *)(core + 1) = (struct mlx5_ib_alloc_ucontext_resp){
        .qp_tab_size = 1 << 18,
        .bf_reg_size = 512,
        .tot_bfregs = 16,
        .num_dyn_bfregs = 1024,
        .cache_line_size = 64,
        .max_sq_desc_sz = 1024,
        .max_rq_desc_sz = 512,
        .max_send_wqebb = MAX_WR,
        .max_recv_wr = MAX_WR,
        .max_srq_recv_wr = MAX_WR,
        .num_ports = 1,
        .cqe_version = 1,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
        .cmds_supp_uhw = 3,
        .clock_info_versions = 1 << MLX5_IB_CLOCK_INFO_V1,
        .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
        .comp_mask = settings.lacks_clock_page ? 0 : MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET};
}

static void describe_device(struct ib_uverbs_ex_query_device_resp *device, int extended, size_t length) {
    device->base = (struct ib_uverbs_query_device_resp){.vendor_id = 0x2c9,
                                                        .vendor_part_id = 4123,
                                                        .max_qp = 131072,
                                                        .max_qp_wr = MAX_WR,
                                                        .max_sge = 30,
                                                        .max_cqe = MAX_CQE,
                                                        .max_srq = 1 << 23,
                                                        .max_srq_wr = MAX_WR - 1,
                                                        .max_srq_sge = 31,
                                                        .max_qp_rd_atom = 16,
                                                        .max_qp_init_rd_atom = 16,
                                                        .atomic_cap = IBV_ATOMIC_HCA,
                                                        .phys_port_cnt = 1,
                                                        .max_mr_size = ~0ull};
    if (!extended)
        return;
    device->response_length = length;
    device->timestamp_mask = INT64_MAX;
    device->hca_core_clock = CLOCK_KHZ;
    device->tm_caps = (struct ib_uverbs_tm_caps){.max_num_tags = MAX_TAGS, .max_ops = MAX_WR, .max_sge = 1};
}

static void describe_port(struct ib_uverbs_query_port_resp *port) {
    *port = (struct ib_uverbs_query_port_resp){.state = IBV_PORT_ACTIVE,
                                               .active_mtu = IBV_MTU_4096,
                                               .max_mtu = IBV_MTU_4096,
                                               .max_msg_sz = 1 << 30,
                                               .lid = settings.roce ? 0 : own_lid,
                                               .gid_tbl_len = 1,
                                               .pkey_tbl_len = 1,
                                               .active_width = 2,
                                               .active_speed = 64,
                                               .link_layer =
                                                   settings.roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND};
}

// Runs one command under the NIC's lock. `reply` is zeroed, and each driver's part follows the core's.
int run_command(const struct ib_uverbs_cmd_hdr *header, bool extended, const char *request, void *reply) {
#define REQUEST(command) ((const struct ib_uverbs_##command *)request)
#define DRIVER_PART(command) (request + (extended ? header->in_words * 8u : sizeof(struct ib_uverbs_##command)))
    // A plain command that creates a CQ or a QP is the extended one's fields, after the address of the reply.
    const void *extended_fields = request + (extended ? 0 : sizeof(uint64_t));
    static uint32_t stateless_handles;
    switch (header->command & IB_USER_VERBS_CMD_COMMAND_MASK) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
        describe_context(reply);
        return 0;
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        describe_device(reply, extended, header->out_words * 8);
        return 0;
    case IB_USER_VERBS_CMD_QUERY_PORT:
        describe_port(reply);
        return 0;
    case IB_USER_VERBS_CMD_CREATE_CQ: {
        const struct ib_uverbs_ex_create_cq *asked = extended_fields;
        if (asked->cqe > MAX_CQE || asked->comp_vector >= COMP_VECTORS)
            return EINVAL;
        return create_cq(asked, DRIVER_PART(create_cq), reply);
    }
    case IB_USER_VERBS_CMD_DESTROY_CQ:
        destroy_cq(REQUEST(destroy_cq)->cq_handle, reply);
        return 0;
    case IB_USER_VERBS_CMD_CREATE_QP:
        return create_qp(extended_fields, DRIVER_PART(create_qp), reply);
    case IB_USER_VERBS_CMD_MODIFY_QP:
        return modify_qp(REQUEST(modify_qp));
    case IB_USER_VERBS_CMD_QUERY_QP:
        query_qp(REQUEST(query_qp)->qp_handle, reply);
        return 0;
    case IB_USER_VERBS_CMD_DESTROY_QP:
        destroy_qp(REQUEST(destroy_qp)->qp_handle);
        return 0;
    case IB_USER_VERBS_CMD_CREATE_SRQ:
        if (REQUEST(create_srq)->max_wr >= MAX_WR)
            return EINVAL;
        return create_srq(REQUEST(create_srq)->max_wr, REQUEST(create_srq)->max_sge, DRIVER_PART(create_srq), reply);
    case IB_USER_VERBS_CMD_CREATE_XSRQ: {
        const struct ib_uverbs_create_xsrq *asked = REQUEST(create_xsrq);
        if (asked->max_wr >= MAX_WR || (asked->srq_type == IBV_SRQT_TM && asked->max_num_tags > MAX_TAGS))
            return EINVAL;
        return create_srq(asked->max_wr, asked->max_sge, DRIVER_PART(create_xsrq), reply);
    }
    case IB_USER_VERBS_CMD_DESTROY_SRQ:
        destroy_srq(REQUEST(destroy_srq)->srq_handle);
        return 0;
    case IB_USER_VERBS_CMD_REG_MR:
        return register_mr(REQUEST(reg_mr), reply);
    case IB_USER_VERBS_CMD_DEREG_MR:
        deregister_mr(REQUEST(dereg_mr)->mr_handle);
        return 0;
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
        return create_channel(reply);
    case IB_USER_VERBS_CMD_ALLOC_PD:
    case IB_USER_VERBS_CMD_OPEN_XRCD:
    case IB_USER_VERBS_CMD_CREATE_AH:
        *(uint32_t *)reply = ++stateless_handles;
        return 0;
    case IB_USER_VERBS_CMD_DEALLOC_PD:
    case IB_USER_VERBS_CMD_CLOSE_XRCD:
    case IB_USER_VERBS_CMD_DESTROY_AH:
        return 0;
    default:
        fprintf(stderr, "fake-mlx5: command %#x is not faked\n", header->command);
        return EOPNOTSUPP;
    }
}
