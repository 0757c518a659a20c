/* Field cases 26 and 27: Estafet leaves signals and libc's code alone, and bears a fast timer.
 *
 * Built as a shared object it is the guest, which links Estafet. Built with LOADER it is the host, which does not. */
#ifndef LOADER
#include "traffic.h"

void visit(void (*compare)(void))
{
    estafet_endpoint *endpoint = join();
    compare();
    for (int round = 0; round < 40; round++) {
        /* The other rank falls asleep meanwhile. */
        if (round % 8 == 0 && estafet_rank(endpoint) == 0)
            for (int nap = 0; nap < 30; nap++) usleep(1000);
        swap_each_size(endpoint, 0);
    }
    compare();
    OK(estafet_close(endpoint));
}
#else
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

typedef struct {
    void (*handlers[NSIG])(int);
    int flags[NSIG], blocked[NSIG];
    unsigned long code;
} state_t;

static state_t first;
static volatile sig_atomic_t ticks;

static int sum_libc(struct dl_phdr_info *object, size_t size, void *sum)
{
    (void)size;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++) {
        if (!strstr(object->dlpi_name, "libc.so") || part->p_type != PT_LOAD || !(part->p_flags & PF_X)) continue;
        for (size_t at = 0; at < part->p_memsz; at++)
            *(unsigned long *)sum =
                *(unsigned long *)sum * 31 + ((unsigned char *)object->dlpi_addr)[part->p_vaddr + at];
    }
    return 0;
}

static void observe(state_t *state)
{
    sigset_t mask;
    struct sigaction action;
    memset(state, 0, sizeof *state);
    sigprocmask(SIG_BLOCK, NULL, &mask);
    for (int number = 1; number < NSIG; number++) {
        if (sigaction(number, NULL, &action) != 0) continue;
        state->handlers[number] = action.sa_handler;
        state->flags[number] = action.sa_flags;
        state->blocked[number] = sigismember(&mask, number);
    }
    dl_iterate_phdr(sum_libc, &state->code);
}

static void compare(void)
{
    state_t now;
    observe(&now);
    assert(first.code != 0 && memcmp(&now, &first, sizeof now) == 0);
}

/* It does not ask for calls to be restarted. */
static void tick(int number)
{
    assert(number == SIGALRM && gettid() == getpid());
    ticks++;
}

int main(int argc, char **argv)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL);
    observe(&first);
    void *guest = dlopen(argv[argc - 1], RTLD_NOW);
    assert(guest != NULL);
    compare();
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    ((void (*)(void (*)(void)))dlsym(guest, "visit"))(compare);
    dlclose(guest);
    compare();
    assert(ticks > 50);
    return 0;
}
#endif
