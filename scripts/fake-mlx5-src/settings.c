// Reads the settings from the environment.
#include "device.h"
#include <stdarg.h>

struct settings settings;

void die(const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    fputs("fake-mlx5: ", stderr);
    vfprintf(stderr, format, rest);
    fputc('\n', stderr);
    va_end(rest);
    abort();
}

static struct fault read_fault(const char *name) {
    const char *text = getenv(name);
    if (!text)
        return (struct fault){0};
    long long at;
    int syndrome, vendor_code, used = 0;
    if (sscanf(text, "%lli:%i:%i%n", &at, &syndrome, &vendor_code, &used) != 3 || text[used] || at < 1 ||
        syndrome < 1 || syndrome > UINT8_MAX || vendor_code < 0 || vendor_code > UINT8_MAX) {
        fprintf(stderr, "fake-mlx5: %s=%s is not N:SYNDROME:VENDOR_CODE, such as 100:0x13:0x88\n", name, text);
        _exit(2);
    }
    return (struct fault){.at = at, .syndrome = syndrome, .vendor_code = vendor_code};
}

__attribute__((constructor)) static void read_settings(void) {
    settings = (struct settings){.roce = getenv("FAKE_MLX5_ROCE") != NULL,
                                 .lacks_clock_page = getenv("FAKE_MLX5_64K_PAGES") != NULL,
                                 .init_qps = getenv("FAKE_MLX5_INIT_QPS") != NULL,
                                 .deliver = getenv("FAKE_MLX5_DELIVER") != NULL,
                                 .scatter = getenv("FAKE_MLX5_SCATTER") != NULL,
                                 .check_overrun = getenv("FAKE_MLX5_CHECK_OVERRUN") != NULL,
                                 .send_fault = read_fault("FAKE_MLX5_SEND_ERROR"),
                                 .receive_fault = read_fault("FAKE_MLX5_RECV_ERROR"),
                                 .log = getenv("FAKE_MLX5_LOG"),
                                 .turnaround = getenv("FAKE_MLX5_TURNAROUND"),
                                 .steps = getenv("FAKE_MLX5_STEPS")};
    settings.inspects_wqes =
        settings.deliver || settings.scatter || settings.check_overrun || settings.send_fault.at || settings.log;
}
