// MRs, and the NIC's access to the memory that they name, here and in other processes.
#include "fabric.h"
#include <sys/mman.h>
#include <sys/uio.h>

enum { KEY_SHIFT = 8 };

int register_mr(const struct ib_uverbs_reg_mr *asked, struct ib_uverbs_reg_mr_resp *reply) {
    static uint32_t last;
    for (int tried = 0; tried < MAX_HANDLES; tried++) {
        uint32_t handle = ++last % MAX_HANDLES;
        if (!handle || own_port->mrs[handle].key)
            continue;
        // The low byte differs between processes, and is never that of MLX5_INVALID_LKEY.
        uint32_t key = handle << KEY_SHIFT | (1 + own_lid % UINT8_MAX);
        own_port->mrs[handle] = (struct mr){asked->start, asked->length, asked->hca_va, key, asked->access_flags};
        *reply = (struct ib_uverbs_reg_mr_resp){.mr_handle = handle, .lkey = key, .rkey = key};
        // The kernel maps an MR's pages to pin them. Where this fails, the first access maps them instead.
        uint64_t first_page = asked->start & -sysconf(_SC_PAGESIZE);
        madvise((void *)first_page, asked->start + asked->length - first_page,
                asked->access_flags & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
        return 0;
    }
    return ENOMEM;
}

void deregister_mr(uint32_t handle) { own_port->mrs[handle].key = 0; }

// The address in the port's process, or NULL if the key does not allow the access.
static char *translate(const struct port *port, uint32_t key, uint64_t address, uint64_t length, uint32_t access) {
    const struct mr *mr = &port->mrs[(key >> KEY_SHIFT) % MAX_HANDLES];
    uint64_t offset = address - mr->iova;
    bool is_allowed = key && mr->key == key && (mr->access & access) == access;
    return is_allowed && offset <= mr->length && length <= mr->length - offset ? (char *)(mr->start + offset) : NULL;
}

// Reads a WQE's data segments. Returns false for a protection error.
bool find_buffers(const struct mlx5_wqe_data_seg *segments, uint32_t count, uint32_t access, struct buffers *found) {
    found->count = found->length = 0;
    for (uint32_t index = 0; index < count && index < MAX_SGES; index++) {
        const struct mlx5_wqe_data_seg *segment = &segments[index];
        uint32_t length = be32toh(segment->byte_count);
        char *at;
        if (length & MLX5_INLINE_SEG) {
            length &= ~MLX5_INLINE_SEG;
            at = (char *)segment + sizeof(struct mlx5_wqe_inl_data_seg);
            if (access || at + length > (const char *)(segments + count))
                return false;
            index += (sizeof(struct mlx5_wqe_inl_data_seg) + length - 1) / SEGMENT_BYTES;
        } else if (be32toh(segment->lkey) == MLX5_INVALID_LKEY) {
            break;
        } else {
            // To the hardware, a length of 0 means 2 GiB.
            length = length ? length : 1u << 31;
            if (!(at = translate(own_port, be32toh(segment->lkey), be64toh(segment->addr), length, access)))
                return false;
        }
        found->list[found->count++] = (struct buffer){at, length};
        found->length += length;
    }
    return true;
}

static inline void copy(const struct buffers *buffers, uint64_t offset, char *bytes, size_t length, bool to_buffers) {
    for (const struct buffer *buffer = buffers->list; length; buffer++) {
        if (offset >= buffer->length) {
            offset -= buffer->length;
            continue;
        }
        size_t part = buffer->length - offset < length ? buffer->length - offset : length;
        memcpy(to_buffers ? buffer->at + offset : bytes, to_buffers ? bytes : buffer->at + offset, part);
        bytes += part;
        length -= part;
        offset = 0;
    }
}

void copy_from_buffers(const struct buffers *from, uint64_t offset, char *to, size_t length) {
    copy(from, offset, to, length, false);
}

void copy_to_buffers(const struct buffers *to, uint64_t offset, const char *from, size_t length) {
    copy(to, offset, (char *)from, length, true);
}

// The functions below return 0 or an error CQE's syndrome. The requester's process moves the bytes, because a target
// need not poll.

static uint8_t transfer(const struct peer *peer, const struct mlx5_wqe_raddr_seg *remote, const struct buffers *local,
                        uint32_t access, bool is_write) {
    if (!peer)
        return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    if (!local->length)
        return 0;
    char *at = translate(peer->port, be32toh(remote->rkey), be64toh(remote->raddr), local->length, access);
    if (!at)
        return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    struct iovec here[MAX_SGES];
    for (uint32_t index = 0; index < local->count; index++)
        here[index] = (struct iovec){local->list[index].at, local->list[index].length};
    // The last byte is copied on its own and last, since a target may watch it for the whole message.
    struct iovec there[] = {{at, local->length - 1}, {at + local->length - 1, 1}};
    ssize_t moved = (is_write ? process_vm_writev : process_vm_readv)(peer->pid, here, local->count, there, 2, 0);
    if (moved < 0 && errno != ESRCH && errno != EFAULT)
        die("cannot reach the memory of process %d, which needs FAKE_MLX5_DELIVER too: %m", peer->pid);
    if (moved < 0 && errno == ESRCH)
        return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    return (uint64_t)moved == local->length ? 0 : MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
}

uint8_t write_remote(const struct peer *peer, const struct mlx5_wqe_raddr_seg *to, const struct buffers *from) {
    return transfer(peer, to, from, IBV_ACCESS_REMOTE_WRITE, true);
}

uint8_t read_remote(const struct peer *peer, const struct mlx5_wqe_raddr_seg *from, const struct buffers *to) {
    return transfer(peer, from, to, IBV_ACCESS_REMOTE_READ, false);
}

// An atomic operation, whose operands follow `at`. It is atomic only among one process's requests.
uint8_t change_remote(const struct peer *peer, const struct mlx5_wqe_raddr_seg *at, uint8_t opcode,
                      const struct buffers *old_value) {
    const struct mlx5_wqe_atomic_seg *operands = (const void *)(at + 1);
    uint64_t value = 0;
    struct buffers word = {.count = 1, .length = sizeof value, .list = {{(char *)&value, sizeof value}}};
    if (old_value->length != sizeof value)
        return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    uint8_t syndrome = transfer(peer, at, &word, IBV_ACCESS_REMOTE_ATOMIC, false);
    if (syndrome)
        return syndrome;
    copy_to_buffers(old_value, 0, (const char *)&value, sizeof value);
    if (opcode == MLX5_OPCODE_ATOMIC_FA)
        value += be64toh(operands->swap_add);
    else if (value == be64toh(operands->compare))
        value = be64toh(operands->swap_add);
    return transfer(peer, at, &word, IBV_ACCESS_REMOTE_ATOMIC, true);
}
