// Measures FAKE_MLX5_TURNAROUND: the CPU time from a receive's CQE to the next doorbell.
//
// The NIC sees a doorbell only at the next poll, and a program may do other work before that. So the UAR pages are made
// read-only when the CQE is written, and the fault's handler reads the clock. The fault's own time is measured before
// each sample, on a page that is written at once, and its median is taken off.
#include "device.h"
#include <signal.h>
#include <sys/mman.h>

enum { MAX_UARS = 1024, UAR_BYTES = 4096, MAX_NS = 1 << 16 };

// How many samples took each number of nanoseconds. The last entry counts all longer ones too.
struct histogram {
    uint32_t total, counts[MAX_NS];
};

static struct histogram turnarounds, bare_faults, *timing;
static uint64_t started;
static char *bare_page;
static struct sigaction earlier_action;
static uint32_t uar_count;
static struct uar {
    char *page;
    bool is_protected;
} uars[MAX_UARS];

static struct uar *uar_at(const char *page) {
    for (uint32_t index = 0; index < uar_count; index++)
        if (uars[index].page == page)
            return &uars[index];
    return NULL;
}

static void note_fault(int number, siginfo_t *info, void *context) {
    uint64_t elapsed = nic_clock() - started;
    (void)context;
    char *page = (char *)((uintptr_t)info->si_addr & -UAR_BYTES);
    struct uar *uar = uar_at(page);
    if ((!uar && page != bare_page) || mprotect(page, UAR_BYTES, PROT_READ | PROT_WRITE)) {
        sigaction(number, &earlier_action, NULL); // The program's own fault, which now happens again.
        return;
    }
    if (uar)
        uar->is_protected = false;
    if (timing) {
        timing->counts[elapsed < MAX_NS ? elapsed : MAX_NS - 1]++;
        timing->total++;
    }
    timing = NULL;
    stop_stepping();
}

void time_doorbells_on(char *page) {
    lock_nic();
    if (!bare_page) {
        bare_page = mmap(NULL, UAR_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        struct sigaction action = {.sa_sigaction = note_fault, .sa_flags = SA_SIGINFO};
        if (sysconf(_SC_PAGESIZE) != UAR_BYTES || bare_page == MAP_FAILED ||
            sigaction(SIGSEGV, &action, &earlier_action))
            die("cannot time doorbells, which needs pages of 4 KiB");
    }
    if (uar_count == MAX_UARS)
        die("cannot time more than %d UAR pages", MAX_UARS);
    uars[uar_count++] = (struct uar){page, false};
    unlock_nic();
}

// libmlx5 has unmapped the page, and its address may be used for something else.
void forget_uar(const char *page) {
    struct uar *uar = uar_at(page);
    if (uar)
        *uar = uars[--uar_count];
}

static void start(struct histogram *histogram) {
    timing = histogram;
    started = nic_clock();
    atomic_signal_fence(memory_order_seq_cst);
}

void start_turnaround(void) {
    mprotect(bare_page, UAR_BYTES, PROT_READ);
    start(&bare_faults);
    *(volatile char *)bare_page = 0;
    atomic_signal_fence(memory_order_seq_cst);
    for (struct uar *uar = uars; uar < uars + uar_count; uar++)
        if (!uar->is_protected)
            uar->is_protected = !mprotect(uar->page, UAR_BYTES, PROT_READ);
    start(&turnarounds);
    if (unlikely(settings.steps))
        start_stepping();
}

static int median(const struct histogram *histogram) {
    int nanoseconds = 0;
    for (uint32_t below = histogram->counts[0]; below <= histogram->total / 2;)
        below += histogram->counts[++nanoseconds];
    return nanoseconds;
}

__attribute__((destructor)) static void save_turnaround(void) {
    if (!turnarounds.total)
        return;
    FILE *file = fopen(settings.turnaround, "w");
    if (!file || fprintf(file, "%u %d\n", turnarounds.total, median(&turnarounds) - median(&bare_faults)) < 0 ||
        fclose(file))
        die("cannot write %s: %m", settings.turnaround);
}
