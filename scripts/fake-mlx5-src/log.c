// Writes FAKE_MLX5_LOG: what a program gave the NIC, for comparing two ways of posting.
#include "device.h"
#include <fcntl.h>

// A UAR page's second half has four BlueFlame registers, each of two buffers.
enum { MAX_UARS = 1024, UAR_BYTES = 4096, FIRST_BUFFER = 0x800, BUFFER_BYTES = 256, UNWRITTEN = 0xa5 };

static char *uars[MAX_UARS];
static uint32_t uar_count;

static void log_line(const char *kind, uint32_t qp_number, uint32_t number, const void *bytes, size_t length) {
    static int file = -1;
    if (file < 0 && (file = open(settings.log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) < 0)
        die("cannot open %s: %m", settings.log);
    char line[64 + 2 * MAX_WQE_BYTES];
    int used = sprintf(line, "%s %u %u%s", kind, qp_number, number, length ? " " : "");
    for (size_t index = 0; index < length; index++)
        used += sprintf(line + used, "%02x", ((const uint8_t *)bytes)[index]);
    line[used++] = '\n';
    if (write(file, line, used) != used)
        die("cannot write %s: %m", settings.log);
}

void log_wqe(const char *queue, const struct qp *qp, uint16_t counter, const void *wqe, size_t length) {
    log_line(queue, qp->number, counter, wqe, length);
}

void watch_uar(char *page) {
    memset(page + FIRST_BUFFER, UNWRITTEN, UAR_BYTES - FIRST_BUFFER);
    lock_nic();
    if (uar_count == MAX_UARS)
        die("cannot log more than %d UAR pages", MAX_UARS);
    uars[uar_count++] = page;
    unlock_nic();
}

// Logs the words that have been written since the last look, and marks them as unwritten again.
static void log_blueflame(char *page, uint32_t offset) {
    uint64_t *words = (void *)(page + offset), unwritten, copy[BUFFER_BYTES / sizeof *words];
    memset(&unwritten, UNWRITTEN, sizeof unwritten);
    size_t count = BUFFER_BYTES / sizeof *words;
    while (count && words[count - 1] == unwritten)
        count--;
    if (!count)
        return;
    for (size_t index = 0; index < count; index++)
        copy[index] = __atomic_exchange_n(&words[index], unwritten, __ATOMIC_RELAXED);
    struct mlx5_wqe_ctrl_seg control = {0};
    memcpy(&control, copy, sizeof *copy);
    log_line("blueflame", be32toh(control.qpn_ds) >> 8, offset, copy, count * sizeof *words);
}

void log_doorbells(void) {
    for (const struct qp *qp = qps; qp <= &qps[highest_qp_handle]; qp++) {
        if (!qp->number)
            continue;
        struct receive_queue *receives = qp->rest->receives;
        uint32_t posted = receives->ring ? be32toh(*receives->doorbell) : 0;
        if ((uint16_t)posted != receives->logged)
            log_line("recv-doorbell", qp->number, posted, NULL, 0);
        receives->logged = posted;
        posted = qp->ring ? be32toh(*qp->doorbell) : 0;
        if ((uint16_t)posted != qp->rest->logged_end)
            log_line("send-doorbell", qp->number, posted, NULL, 0);
        qp->rest->logged_end = posted;
    }
    for (uint32_t index = 0; index < uar_count; index++)
        for (uint32_t offset = FIRST_BUFFER; offset < UAR_BYTES; offset += BUFFER_BYTES)
            log_blueflame(uars[index], offset);
}
