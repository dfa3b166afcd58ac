// Writes FAKE_MLX5_STEPS: every instruction from a receive's CQE to the next doorbell, found by single-stepping on
// x86-64.
//
// A few turnarounds are stepped, and the one of median length is kept, since any one can meet the program's other work.
#include "device.h"
#include <dlfcn.h>
#include <signal.h>
#include <ucontext.h>

enum { EVERY = 97, SAMPLES = 9, MAX_STEPS = 1 << 14, TRAP_FLAG = 0x100 };

static struct sample {
    uint32_t count;
    void *addresses[MAX_STEPS];
} samples[SAMPLES], *stepping;
static uint32_t turnarounds, sample_count;

#ifdef __x86_64__
static void note_step(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (stepping && stepping->count < MAX_STEPS)
        stepping->addresses[stepping->count++] = (void *)registers[REG_RIP];
    else
        registers[REG_EFL] &= ~TRAP_FLAG;
}

void start_stepping(void) {
    if (++turnarounds % EVERY || sample_count == SAMPLES)
        return;
    struct sigaction action = {.sa_sigaction = note_step, .sa_flags = SA_SIGINFO};
    sigaction(SIGTRAP, &action, NULL);
    stepping = &samples[sample_count++];
    atomic_signal_fence(memory_order_seq_cst);
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | TRAP_FLAG);
}
#else
void start_stepping(void) { (void)turnarounds; }
#endif

void stop_stepping(void) { stepping = NULL; }

static int by_length(const void *one, const void *other) {
    return (int)((const struct sample *)one)->count - (int)((const struct sample *)other)->count;
}

__attribute__((destructor)) static void save_steps(void) {
    if (!settings.steps)
        return;
    qsort(samples, sample_count, sizeof *samples, by_length);
    const struct sample *median = &samples[sample_count / 2];
    FILE *file = fopen(settings.steps, "w");
    for (uint32_t step = 0; file && step < median->count; step++) {
        Dl_info object;
        if (dladdr(median->addresses[step], &object))
            fprintf(file, "%#tx %s\n", (char *)median->addresses[step] - (char *)object.dli_fbase, object.dli_fname);
    }
    if (!file || fclose(file))
        die("cannot write %s: %m", settings.steps);
}
